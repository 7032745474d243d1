"""What people type and save gives the clean input's result, or a message that names the cause."""

import json
import shutil
from pathlib import Path

import pytest

import reshard
from benchmarks.models import llama
from tests.support.models import contents


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = llama(tmp_path_factory.mktemp("mistakes") / "model", 2, hidden=48, ffn=80, heads=4, kv_heads=2, vocab=102)
    (folder / "tokenizer.json").write_text('{"version": "1.0"}')
    return folder


@pytest.fixture
def model(pristine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(pristine, "model"))


@pytest.fixture
def snapshot(model):
    """The model as the Hub's cache holds it."""
    repository = Path("models--org--name")
    for folder in ("blobs", "refs", "snapshots/abc"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    for number, file in enumerate(model.iterdir()):
        shutil.copy(file, repository / f"blobs/{number}")
        (repository / "snapshots/abc" / file.name).symlink_to(f"../../blobs/{number}")
    return repository / "snapshots/abc"


def converted(source, destination="out", **options):
    reshard.convert(source, destination, **options)
    return contents(destination)


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        ("ranks", "config.json"),
        ("ranks", "reshard.json"),
        ("meta", "params.json"),
        ("megatron", "latest_checkpointed_iteration.txt"),
    ],
)
def test_a_describing_file_stands_for_its_folder(model, layout, file):
    reshard.convert(model, "cut", to=layout, tp=1 if layout == "megatron" else 2)
    assert converted(f"cut/{file}") == converted("cut", "clean")


def test_odd_paths(model, snapshot):
    clean = converted(model, "clean")
    shutil.copytree(model, odd := "a b=c[1]*?#%20é")
    assert converted(f"{odd}/", f"{odd}/x y=[z]/") == clean
    assert converted(snapshot) == clean
    Path("link").symlink_to(snapshot)
    assert converted("link/../abc", "climbed") == clean


def test_files_from_windows(model):
    clean = converted(model, "clean", tp=2)
    for file in (model / "config.json", model / "model.safetensors.index.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    Path("job.yaml").write_text(
        "source: model/\nray: Off\ndtype: Keep\nto: RANKS\ntp: 2\ndestination: out\n", "utf-8-sig", newline="\r\n"
    )
    reshard.run("job.yaml")
    output = contents("out")
    assert json.loads(output.pop("config.json").decode()) == json.loads(clean.pop("config.json"))
    assert output == clean


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_broken_link_is_not_passed_over(snapshot, name):
    (snapshot / name).resolve().unlink()
    with pytest.raises(reshard.InputError, match=f"(?s)links that lead nowhere.*{name} -> "):
        reshard.convert(snapshot, "out")


@pytest.mark.parametrize(
    ("source", "destination", "options", "message"),
    [
        ("model", Path("s3://bucket/out"), {}, "pathlib drops"),
        ("gs:/bucket/in", "out", {}, "a URL with 'gs://'"),
        (None, "out", {}, "expected a path or a URL, not None"),
        ("model", "o\0ut", {}, "expected a path or a URL"),
        ("org/name", "out", {}, "given as hf://org/name"),
        ("model ", "out", {}, "white space"),
        ("models--org--name", "out", {}, "Hub's cache; give .*/snapshots/abc$"),
        ("model.gguf", "out", {}, "not a safetensors or torch.save file"),
        ("model.tar.gz", "out", {}, "is an archive"),
        ("model", "out", {"config": "model/tokenizer.json"}, "has no model_type"),
        ("model", "out", {"ray": "none", "dry_run": True}, "--ray: expected auto, off, local"),
        ("model", "out", {"to": "safetensors"}, "the choices are .*hf"),
        ("model", "out", {"tpp": None}, "did you mean 'tp'"),
    ],
)
def test_refusals(snapshot, source, destination, options, message):
    Path("model.gguf").write_bytes(b"GGUF")
    Path("model.tar.gz").write_bytes(b"\x1f\x8b")
    before = set(Path().iterdir())
    with pytest.raises(reshard.InputError, match=message):
        reshard.convert(source, destination, **options)
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(("text", "message"), [("\n", "is empty"), ("version https://git-lfs.github.com/", "LFS")])
def test_a_config_that_never_arrived(model, text, message):
    (model / "config.json").write_text(text)
    with pytest.raises(reshard.InputError, match=message):
        reshard.inspect(model)


def test_the_roots_of_an_export(model):
    shutil.copytree(model, "run/checkpoint-5")
    with pytest.raises(reshard.InputError, match="is the run itself"):
        reshard.export("run", "./run/")
    reshard.export("run", "exports")
    for command, path in (
        (reshard.inspect, "exports"),
        (reshard.inspect, "exports/LATEST"),
        (reshard.verify, "exports"),
    ):
        with pytest.raises(reshard.InputError, match=r"give .*/exports/step-5$"):
            command(path)


def test_yaml_keeps_the_digits_that_were_typed(model):
    model.rename("0100")
    Path("job.yaml").write_text("source: 0100\ndestination: out\nto: vllm\ntp: 02\nset: {version: 0.30}\n")
    assert "vLLM 0.30" in reshard.run("job.yaml").outputs[0].loader
    assert json.loads(Path("out/reshard.json").read_text())["settings"]["version"] == "0.30"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tp:\u00a02\ndestination: out", r"line 2 has the character U\+00A0"),
        ("destination: ${OUT}/a", "line 2: destination: a job file expands no variables"),
        ("outputs:\n- destination: s3://b/$DAY", r"line 3: .*write out \$DAY"),
        ("outputs:\n- destination:", "line 3: the key 'destination' has no value"),
        ("outputs: [out]", "line 2: outputs: expected keys and values, not 'out'"),
        ("destination: out\n---\ntp: 2", "line 3: not valid YAML: expected a single document"),
    ],
)
def test_job_files_as_people_write_them(model, text, message):
    Path("job.yaml").write_text(f"source: model\n{text}\n")
    with pytest.raises(reshard.InputError, match=message):
        reshard.run("job.yaml")


def test_an_output_with_no_config_says_so(model):
    (model / "config.json").unlink()
    assert any("no config.json" in note for note in reshard.convert(model, "out").notes)


def test_none_is_the_default(model):
    assert converted(model, tp=None, drop=None, from_=None) == converted(model, "clean")


def test_the_package_lists_its_names_and_no_others():
    assert {"convert", "load", "moe", "Report", "InputError", "ValuesError"} <= set(dir(reshard))
    assert all(getattr(reshard, name) for name in reshard.__all__)
    assert not hasattr(reshard, "validated") and not hasattr(reshard, "listed")
