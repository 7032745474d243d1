import gzip
import json
from pathlib import Path

import jsonschema
import pytest
import yaml

import reshard
from reshard.errors import InputError
from tests.support import models
from tests.support.outside import SAMPLES, require

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def job(tiny, tmp_path):
    def write(text):
        (tmp_path / "job.yaml").write_text(text.replace("SRC", str(tiny())).replace("OUT", str(tmp_path)), newline="")
        return tmp_path / "job.yaml"

    return write


def test_outputs_take_the_jobs_keys_unless_they_give_their_own(job, tiny, tmp_path):
    text = "\ufeffsource: SRC/\nray: off\ndtype: BFloat16\n"
    text += "outputs:\n- {destination: OUT/a}\n- {destination: OUT/b, tp: 2, dtype: fp16}\n"
    report = reshard.run(job(text.replace("\n", "\r\n")))
    assert report.as_dict()["bytes_written"] == sum(output.bytes_written for output in report.outputs)
    for name, options in (("a", {"dtype": "bf16"}), ("b", {"tp": 2, "dtype": "fp16"})):
        reshard.convert(tiny(), tmp_path / "flags" / name, **options)
        assert models.contents(tmp_path / name, ()) == models.contents(tmp_path / "flags" / name, ())


def test_a_mixture_of_experts_runs_from_a_job_file(job, tiny, tmp_path):
    experts = [{"source_model": str(tiny("mistral")), "noise_scale": 0.1}] * 2
    (tmp_path / "moe.yml").write_text(
        yaml.dump({"base_model": str(tiny("mistral")), "gate_mode": "random", "experts": experts})
    )
    reshard.run(job("moe: OUT/moe.yml\nrandom_seed: 3\ndestination: OUT/a\n"))
    reshard.moe(tmp_path / "moe.yml", tmp_path / "b", random_seed=3)
    assert models.contents(tmp_path / "a") == models.contents(tmp_path / "b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "source: SRC\noutputs:\n- destination: OUT/a\n  dtpye: bf16\n",
            "line 4: unknown key 'dtpye'; did you mean 'dtype'",
        ),
        (
            "source: SRC\ndestination: OUT/a\nexport: {max-age: 1h}\n",
            "line 3: unknown key 'max-age'; did you mean 'max_age'",
        ),
        ("sorce: SRC\ndestination: OUT/a\n", "line 1: unknown key 'sorce'; did you mean 'source'"),
        ("source: SRC\ndestination: OUT/a\ntp: two\n", "line 3: tp: .*integer"),
        ("source: SRC\ndestination: OUT/a\nmemory: lots\n", "line 3: memory: 'lots' is not a size"),
        ("source: SRC\ntp: 2\ndestination: OUT/a\ntp: 4\n", "line 4: the key 'tp' is given twice"),
        ("source: SRC\noutputs:\n- tp: 2\n", "line 3: the key 'destination' is missing"),
        ("source: SRC\n", "give `outputs`"),
        ("source: [SRC\n", "not valid YAML"),
        ("", "must hold keys and values"),
        ("source: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("source: SRC\noutputs: [{destination: OUT/a}, {destination: OUT/a/, tp: 2}]\n", "two outputs go to"),
        ("source: SRC\noutputs: [{destination: OUT/a}, {destination: OUT/b, tp: 3}]\n", "--tp 3 does not fit"),
    ],
)
def test_a_bad_job_is_refused_before_anything_is_written(job, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        reshard.run(job(text))
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]


def test_the_schema_is_current_and_judges_the_deployments_jobs(cli):
    schema = json.loads((DEPLOY / "job.schema.json").read_text())
    assert schema == json.loads(cli("schema").stdout), "run: reshard schema > deploy/job.schema.json"
    for text in next(yaml.safe_load_all((DEPLOY / "job-config.yaml").read_text()))["data"].values():
        jsonschema.validate(yaml.safe_load(text), schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(text.replace("dtype", "dtpye")), schema)


def closed(schema):
    """Kubernetes drops unknown fields in silence; make them errors."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    for inner in (*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            closed(inner)
    return schema


@pytest.mark.parametrize(("kind", "longest_name"), [("rayjob", 47), ("raycronjob", 36)])
def test_manifests_fit_kuberays_definitions(kind, longest_name):
    require((definition := SAMPLES.parent / f"kuberay/ray.io_{kind}s.yaml.gz").exists(), definition)
    versions = yaml.load(gzip.decompress(definition.read_bytes()), yaml.CSafeLoader)["spec"]["versions"]
    schema = next(version for version in versions if version["name"] == "v1")["schema"]["openAPIV3Schema"]
    validator, text = jsonschema.Draft4Validator(closed(schema)), (DEPLOY / f"{kind}.yaml").read_text()
    validator.validate(manifest := yaml.safe_load(text))
    assert len(manifest["metadata"]["name"]) <= longest_name
    assert not validator.is_valid(yaml.safe_load(text.replace("volumeMounts", "volumeMount")))
