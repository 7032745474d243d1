"""Surgery by flag. Where an error shows a flag, the test pastes it."""

import shlex
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

import reshard
from reshard import InputError
from reshard.layouts.surgery import flags_for
from tests.support import models

VALUE_HEAD = {"v_head.summary.weight": torch.full((1, 48), 0.5), "v_head.summary.bias": torch.ones(1)}


@pytest.fixture
def state(tiny):
    return models.tensors(tiny())


@pytest.fixture
def write(tiny, tmp_path):
    return lambda state, **changes: models.write(tmp_path / "in", state, models.config_of(tiny()) | changes)


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def advice(flag, source, out, **options):
    """The values of a flag that the refusal of a job shows."""
    with pytest.raises(InputError) as refusal:
        reshard.convert(source, out, **options)
    words = shlex.split(next(line[line.index(flag) :] for line in str(refusal.value).splitlines() if flag in line))
    return [value for word, value in pairwise(words) if word == flag]


def test_select_takes_one_model_of_several(tiny, state, tmp_path):
    ema = {name: tensor / 2 for name, tensor in state.items()}
    torch.save({"live": under("module.", state), "ema": under("_orig_mod.", ema), "step": 7}, tmp_path / "run.pt")
    assert advice("--select", tmp_path / "run.pt", tmp_path / "out", config=tiny()) == ["ema", "live.module"]
    report = reshard.convert(tmp_path / "run.pt", tmp_path / "out", config=tiny(), select="ema")
    models.assert_same(models.tensors(tmp_path / "out"), ema)
    assert {item["rule"] for item in report.as_dict()["dropped"]} == {"--select"}


def test_select_stops_at_a_dot(write, state, tmp_path):
    source = write(under("ema.", state) | under("ema2.", VALUE_HEAD))
    reshard.convert(source, tmp_path / "out", select="ema", tp=2)
    with pytest.raises(InputError, match="--select 'em' matches no tensor; the names start with ema, ema2"):
        reshard.convert(source, tmp_path / "other", select="em")


def test_the_flags_in_the_error_settle_every_unclaimed_tensor(write, state, tmp_path):
    strangers = VALUE_HEAD | {f"model.layers.{n}.mlp.gain": torch.ones(2) for n in range(3)}
    source = write(state | strangers)
    drop = advice("--drop", source, tmp_path / "a", tp=2)
    assert drop == ["model.layers.*.mlp.gain", "v_head.*"]
    reshard.convert(source, tmp_path / "a", tp=2, drop=drop)
    reshard.convert(tmp_path / "a", tmp_path / "dropped")
    models.assert_same(models.tensors(tmp_path / "dropped"), state)

    reshard.convert(source, tmp_path / "b", tp=2, pp=2, replicate=advice("--replicate", source, tmp_path / "b", tp=2))
    for file in (tmp_path / "b").glob("*.safetensors"):
        models.assert_same({name: load_file(file)[name] for name in strangers}, strangers)
    reshard.convert(tmp_path / "b", tmp_path / "kept")
    models.assert_same(models.tensors(tmp_path / "kept"), state | strangers)


def test_the_flags_for_a_layer_too_many_spare_the_others():
    known = [f"layers.{n}.{name}" for n in (0, 1, 30) for name in ("a.weight", "b.weight")]
    assert flags_for("--drop", ["layers.3.a.weight", "layers.3.b.weight"], known) == "--drop 'layers.3.*'"


def test_a_classifier(tiny, tmp_path):
    auto = "AutoModelForSequenceClassification"
    models.build("llama", models.CONFIGS["llama"], auto=auto).save_pretrained(tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "ranks", tp=2, replicate="score.*")
    reshard.convert(tmp_path / "ranks", tmp_path / "out")
    models.assert_same(models.load(tmp_path / "out", auto).state_dict(), models.tensors(tmp_path / "in"))


def test_a_renamed_llama(tiny, write, state, tmp_path):
    source = write({name.replace("model.", "backbone."): t for name, t in state.items()}, model_type="alpaca")
    assert advice("--family", source, tmp_path / "ranks", tp=2) == ["NAME"]
    rename = advice("--rename", source, tmp_path / "ranks", tp=2, family="llama")
    assert rename == ["backbone.=model."]
    reshard.convert(source, tmp_path / "ranks", tp=2, family="llama", rename=rename)
    assert models.config_of(tmp_path / "ranks")["model_type"] == "alpaca"
    reshard.convert(tmp_path / "ranks", tmp_path / "out", config=tiny())
    assert torch.equal(models.logits(tmp_path / "out"), models.logits(tiny()))


def test_a_job_file(write, state, tmp_path, cli):
    source = write(
        under("policy.pretrained_model.", state) | under("policy.", VALUE_HEAD | {"step": torch.ones(1)}),
        model_type="x",
    )
    (tmp_path / "job.yaml").write_text(
        f"source: {source}\nselect: policy\nrename: {{pretrained_model.: ''}}\ndrop: [step]\nreplicate: [v_head.*]\n"
        f"family: llama\noutputs:\n  - {{destination: {tmp_path}/ranks, tp: 2}}\n  - {{destination: {tmp_path}/hf}}\n"
    )
    cli("run", tmp_path / "job.yaml")
    models.assert_same(models.tensors(tmp_path / "hf"), state | VALUE_HEAD)
    assert reshard.diff(tmp_path / "ranks", tmp_path / "hf", family="llama").equal


def test_patterns_may_use_the_stored_name(write, state, tmp_path):
    source = write(under("module.net.", state) | under("module.", VALUE_HEAD))
    reshard.convert(source, tmp_path / "out", rename={"module.net.": ""}, drop=["module.v_head.*"])
    models.assert_same(models.tensors(tmp_path / "out"), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": ["vhead.*"]}, r"--drop 'vhead.\*' matches no tensor"),
        ({"rename": {"nothing.": "x."}}, "--rename 'nothing.' matches no tensor"),
        ({"replicate": ["model.norm.*"]}, r"--replicate 'model.norm.\*' matches no tensor that it applies to"),
        ({"rename": {"v_head.summary.": "lm_head."}}, "lm_head.weight and v_head.summary.weight would both be named"),
        ({"drop": ["model.norm.*"]}, r"missing:\n  model.norm.weight"),
        ({"drop": ["*"]}, "missing"),
        ({"family": "lama"}, "unknown family 'lama'; did you mean 'llama'"),
        ({"family": "qwen3"}, r"missing:\n.*q_norm"),
    ],
)
def test_refusals(write, state, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        reshard.convert(write(state | VALUE_HEAD), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
