"""Casts, the destination's safety, and bad input."""

import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from reshard.errors import InputError, OccupiedError, ValuesError
from reshard.storage.local import LocalStore
from tests.support import models

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("target", DTYPES)
@pytest.mark.parametrize("origin", DTYPES)
def test_casts_equal_torchs_for_every_bit_pattern(tmp_path, out, origin, target):
    patterns = torch.arange(1 << 16, dtype=torch.int32)
    values = (patterns * 65536 + patterns.flip(0) // 7 * 4096 % 65536).view(torch.float32) if origin == "fp32" else None
    values = patterns.short().view(DTYPES[origin]) if values is None else values
    values = values[~(values.isfinite() & values.to(DTYPES[target]).isinf())]
    reshard.convert(models.write(tmp_path / "in", {"x": values}), out, dtype=target)
    actual, expected = models.tensors(out)["x"], values.to(DTYPES[target])
    assert torch.equal(actual.isnan(), expected.isnan())
    models.assert_same({"x": actual[~expected.isnan()]}, {"x": expected[~expected.isnan()]})


def test_a_cast_while_cutting_and_the_config(tiny, tmp_path, out):
    reshard.convert(tiny(), tmp_path / "ranks", tp=4, pp=2, dtype="bfloat16")
    reshard.convert(tmp_path / "ranks", out, max_shard_size="30kB")
    models.assert_same(models.tensors(out), {name: t.bfloat16() for name, t in models.tensors(tiny()).items()})
    assert models.load(out, dtype="auto").dtype == torch.bfloat16
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file.name for file in out.glob("*.safetensors") for name in load_file(file)}
    assert len(set(index["weight_map"].values())) > 3


def test_overflow_fails_the_job_and_keeps_the_old_output(source, out):
    reshard.convert(source, out)
    before, state = models.contents(out, ()), models.tensors(source)
    state["model.norm.weight"][:3] = 70000
    with pytest.raises(ValuesError, match=r"model\.norm\.weight has at least 3 finite values beyond"):
        reshard.convert(models.write(source, state), out, dtype="fp16", overwrite=True)
    assert models.contents(out, ()) == before


def test_any_architecture_is_cast_and_resharded_in_files_but_not_cut(tmp_path, out):
    state = {
        "a.weight": torch.randn(64, 64).half(),
        "a.scale": torch.randn(3),
        "ids": torch.arange(5),
        "none": torch.zeros(0, 2),
    }
    folder = models.write(tmp_path / "in", state | {"one": torch.tensor(1.5).half()}, {"model_type": "new"})
    report = reshard.convert(folder, out, dtype="bf16")
    expected = state | {"a.weight": state["a.weight"].bfloat16(), "one": torch.tensor(1.5).bfloat16()}
    models.assert_same(models.tensors(out), expected)
    assert any("kept in F32: a.scale" in note for note in report.notes)
    with pytest.raises(InputError, match="'new' is not a known family"):
        reshard.convert(folder, tmp_path / "cut", tp=2)


def test_replicas_that_differ_fail_the_job(tiny, tmp_path, out):
    reshard.convert(tiny(), ranks := tmp_path / "ranks", tp=2)
    file = ranks / "shard-00002-model-00001-of-00001.safetensors"
    flip(file, -1)
    with pytest.raises(ValuesError, match=r"copies of model\.norm\.weight differ"):
        reshard.convert(ranks, out)
    assert os.listdir(out) == []
    assert reshard.convert(ranks, out, trust_first_copy=["*.norm.*"]).dropped[0]["rule"] == "--trust-first-copy"
    models.assert_same(models.tensors(out), models.tensors(tiny()))


def test_verify_and_diff_notice_one_flipped_bit(tiny, out, cli):
    reshard.convert(tiny(), out, tp=2)
    file = out / "shard-00001-model-00001-of-00001.safetensors"
    before = load_file(file)["lm_head.weight"].clone()
    flip(file, 8 + int.from_bytes(file.read_bytes()[:8], "little"))
    assert list(reshard.verify(out).faults) == [file.name]
    [difference] = reshard.diff(tiny(), out).differences
    largest = float((load_file(file)["lm_head.weight"] - before).abs().max())
    assert (difference.name, difference.max_abs_difference) == ("lm_head.weight", largest) and largest > 0
    assert "lm_head.weight" in cli("diff", tiny(), out, status=1).stdout
    assert file.name in cli("verify", out, status=1).stdout
    assert reshard.convert(tiny(), out, tp=2, overwrite=True).status == "done" and reshard.verify(out).ok
    file.unlink()
    assert reshard.convert(tiny(), out, tp=2).status == "done" and reshard.verify(out).ok


def test_overwrite_replaces_a_checkpoint_and_spares_other_files(tiny, out):
    shutil.copytree(tiny(), out)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(OccupiedError, match="holds another checkpoint"):
        reshard.convert(tiny(), out, tp=4)
    reshard.convert(tiny(), out, tp=4, overwrite=True)
    with pytest.raises(OccupiedError, match=r'another job.*"tp": 4'):
        reshard.convert(tiny(), out, tp=2)
    reshard.convert(tiny(), out, tp=2, overwrite=True)
    assert set(os.listdir(out)) == {
        *json.loads((out / "reshard.json").read_text())["files"],
        "reshard.json",
        "notes.txt",
    }


def test_a_job_never_replaces_its_own_input(source, tmp_path, out):
    before = models.contents(source)
    (tmp_path / "link").symlink_to(source)
    out.mkdir()
    for path in source.iterdir():
        (out / path.name).symlink_to(path)
    for src, dst in (
        (source, f"{source}/"),
        (source, tmp_path / "link"),
        (out, source),
        (source / "model.safetensors", source),
    ):
        with pytest.raises(InputError, match="its own input"):
            reshard.convert(src, dst, tp=2, overwrite=True)
    reshard.convert(source, out, dtype="bf16", overwrite=True)
    assert models.contents(source) == before


def test_a_dry_run_writes_nothing_and_projects_the_real_run(medium, out):
    planned = reshard.convert(medium, out, tp=4, dry_run=True)
    assert planned.status == "planned" and not out.exists()
    done = reshard.convert(medium, out, tp=4)
    assert (planned.bytes_written, planned.tasks) == (done.bytes_written, done.tasks)
    assert (
        planned.bytes_read == pytest.approx(done.bytes_read, rel=0.001) and done.bytes_read <= 1.01 * done.source_bytes
    )


def test_too_little_disk_or_memory(medium, s3, out, monkeypatch):
    with pytest.raises(InputError, match=r"--memory is too small for this job; \d+MiB would do") as caught:
        reshard.convert(medium, s3 / "out", tp=8, memory="1MiB", dst_option=s3.options)
    enough = re.search(r"\d+MiB", str(caught.value))[0]
    assert any(
        "several passes" in note
        for note in reshard.convert(medium, s3 / "out", tp=8, memory=enough, dst_option=s3.options).notes
    )
    assert reshard.diff(medium, s3 / "out", dst_option=s3.options).equal
    monkeypatch.setattr(LocalStore, "free_nbytes", lambda store: 1_000_000)
    with pytest.raises(InputError, match=r"1\.0 MB free, and the output needs 1\d\d"):
        reshard.convert(medium, out)
    assert not out.exists()


def edit_tensors(folder, change):
    change(state := models.tensors(folder))
    save_file({name: tensor.clone() for name, tensor in state.items()}, folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(models.config_of(folder) | changes))


def index(folder, weight_map):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


BAD = {
    r"3 does not divide 4 attention heads.*\nvalid sizes: 1, 2, 4$": (None, {"tp": 3}),
    "--pp 4 is more than the 3 layers": (None, {"pp": 4}),
    "--ep 2 needs a mixture of experts": (None, {"tp": 2, "ep": 2}),
    "--ep 4 must divide --tp 2": (None, {"tp": 2, "ep": 4}),
    "the hf layout takes no --tp": (None, {"to": "hf", "tp": 2}),
    "unknown layout 'rank'; did you mean 'ranks'": (None, {"to": "rank"}),
    "--dtype: unknown dtype 'int4'": (None, {"dtype": "int4"}),
    "unknown option 'dtpye'; did you mean 'dtype'": (None, {"dtpye": "bf16"}),
    "--tp: .*greater than or equal to 1": (None, {"tp": 0}),
    "no option 'lr'": (None, {"set": ["lr=1"]}),
    r"claims these tensors:\n  v_head": (
        lambda f: edit_tensors(f, lambda s: s.update(v_head=torch.ones(2))),
        {"tp": 2},
    ),
    r"missing:\n  model.norm.weight": (lambda f: edit_tensors(f, lambda s: s.pop("model.norm.weight")), {}),
    r"missing:\n  lm_head.weight": (lambda f: edit_tensors(f, lambda s: s.pop("lm_head.weight")), {}),
    r"other shapes than the config gives": (lambda f: edit_config(f, intermediate_size=96), {}),
    "hidden_size is '48'": (lambda f: edit_config(f, hidden_size="48"), {}),
    "more than 200,000 layers": (lambda f: edit_config(f, num_hidden_layers=10**9), {}),
    "quantised with gptq": (lambda f: edit_config(f, quantization_config={"quant_method": "gptq"}), {"tp": 2}),
    "config.json is not valid JSON": (lambda f: (f / "config.json").write_text("{,"), {}),
    "Git LFS pointer": (
        lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
        {},
    ),
    "model.safetensors is cut short": (lambda f: os.truncate(f / "model.safetensors", 99_000), {}),
    r"(?s)b.safetensors is missing.*c.safetensors is missing": (
        lambda f: index(f, {"x": "b.safetensors", "y": "c.safetensors"}),
        {},
    ),
    "is stale.*\n  x in a.safetensors": (lambda f: index(f, {"x": "a.safetensors"}), {}),
    "leads outside": (lambda f: index(f, {"x": "../a.safetensors"}), {}),
    "holds no checkpoint": (lambda f: (f / "model.safetensors").unlink(), {}),
    "does not exist": (shutil.rmtree, {}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused_before_anything_is_written(source, out, message):
    spoil, options = BAD[message]
    if spoil:
        spoil(source)
    with pytest.raises(InputError, match=message):
        reshard.convert(source, out, **options)
    assert not out.exists()


@pytest.mark.parametrize("number", [1, 4])
def test_a_missing_rank_file_is_named(tiny, tmp_path, out, number):
    reshard.convert(tiny(), tmp_path / "ranks", tp=2, pp=2)
    (tmp_path / "ranks" / (name := f"shard-{number:05}-model-00001-of-00001.safetensors")).unlink()
    with pytest.raises(InputError, match=name):
        reshard.convert(tmp_path / "ranks", out)


def test_a_destination_that_is_a_file(tiny, out):
    out.write_text("mine")
    with pytest.raises(InputError, match="not a folder"):
        reshard.convert(tiny(), out, overwrite=True)
    assert out.read_text() == "mine"


def test_diff_reads_small_neighbours_in_one_request(tiny, s3, monkeypatch):
    from reshard.storage.s3 import S3Store

    deep = tiny(num_hidden_layers=40)
    source, read_into, sizes = s3.upload(deep, "in"), S3Store.read_into, []
    monkeypatch.setattr("reshard.plan.chunks.CHUNK_NBYTES", 256 << 10)
    monkeypatch.setattr(S3Store, "read_into", lambda *call: (sizes.append(len(call[3])), read_into(*call)))
    comparison = reshard.diff(source, deep, src_option=s3.options)
    assert comparison.equal and len(sizes) < comparison.tensors / 5
