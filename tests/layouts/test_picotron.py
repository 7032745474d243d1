"""picotron, judged by its own files, by an independent slicer, and by the step that torch's AdamW takes next."""

import json
import random
import shutil
from contextlib import suppress

import pytest
import torch

import reshard
from reshard.errors import InputError, ValuesError
from tests.containers.test_damage import members_of, zipped
from tests.support import models
from tests.support.outside import sample

PLAIN = {"head_dim": 12, "attention_bias": False, "mlp_bias": False, "vocab_size": 102}


def file_name(t, tp, p, pp):
    return f"weights_tp_rank_world_size={t}_{tp}_pp_rank_world_size={p}_{pp}.pth"


def ranks(folder, tp, pp):
    assert len(list(folder.glob("*.pth"))) == tp * pp
    return {
        (t, p): torch.load(folder / file_name(t, tp, p, pp), weights_only=True) for p in range(pp) for t in range(tp)
    }


def hf_name(name):
    ends = {"embedding": "model.embed_tokens", "final_norm": "model.norm", "final_proj": "lm_head"}
    name = name.replace("decoder_layers", "model.layers").replace(".attention.", ".self_attn.")
    return ends.get(name[:-7], name[:-7].replace("out_proj", "o_proj")) + ".weight"


def part(name, whole, t, tp):
    return whole if "norm" in name else whole.chunk(tp, int("out_proj" in name or "down_proj" in name))[t]


def stepped(folder, tp, pp, gradients):
    """The whole weights after each rank has loaded its file, as picotron does, and has taken one step."""
    parts = {}
    for (t, _), saved in ranks(folder, tp, pp).items():
        parameters = {name: torch.nn.Parameter(weight.clone()) for name, weight in saved["model"].items()}
        optimizer = torch.optim.AdamW(parameters.values(), lr=1.0)
        optimizer.load_state_dict(saved["optimizer"])
        for name, parameter in parameters.items():
            parameter.grad = part(name, gradients[hf_name(name)], t, tp).to(parameter.dtype).clone()
        optimizer.step()
        for name, parameter in parameters.items():
            parts.setdefault(name, []).append(parameter.detach())
    return {
        hf_name(name): found[0] if "norm" in name else torch.cat(found, int("out_proj" in name or "down_proj" in name))
        for name, found in parts.items()
    }


@pytest.fixture(scope="module")
def real():
    return sample("picotron-tp2-pp2")


@pytest.fixture
def native(real, tmp_path):
    (folder := tmp_path / "native").mkdir()
    for file in [*(real / "native").iterdir(), real / "hf/config.json"]:
        shutil.copyfile(file, folder / file.name)
    return folder


@pytest.fixture(scope="module")
def gradients(real):
    generator = torch.Generator().manual_seed(0)
    return {n: torch.randn(t.shape, generator=generator) * 0.01 for n, t in models.tensors(real / "hf").items()}


def edit(folder, change, t=1, p=1):
    saved = torch.load(folder / file_name(t, 2, p, 2))
    change(saved)
    torch.save(saved, folder / file_name(t, 2, p, 2))


def test_picotrons_files_are_read(real, tmp_path):
    report = reshard.convert(real / "native", tmp_path, config=real / "hf")
    models.assert_same(models.tensors(tmp_path), models.tensors(real / "hf"))
    assert "exp_avg_sq" in str(report.dropped)


def test_picotrons_weights_are_written(real, tmp_path, gradients):
    reshard.convert(real / "hf", tmp_path, to="picotron", tp=2, pp=2, set={"lr": "2e-4"})
    theirs = ranks(real / "native", 2, 2)
    for rank, ours in ranks(tmp_path, 2, 2).items():
        assert list(ours["model"]) == list(theirs[rank]["model"])
        models.assert_same(ours["model"], theirs[rank]["model"])
        assert ours["optimizer"] == theirs[rank]["optimizer"] | {"state": {}}
        assert (ours["trained_steps"], ours["trained_tokens"]) == (0, 0)
    stepped(tmp_path, 2, 2, gradients)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (4, 1), (1, 5), (4, 3)])
def test_adamw_takes_the_same_next_step(real, tmp_path, gradients, tp, pp):
    report = reshard.convert(real / "native", tmp_path / "a", config=real / "hf", to="picotron", tp=tp, pp=pp)
    assert not report.dropped
    before = stepped(real / "native", 2, 2, gradients)
    torch.testing.assert_close(stepped(tmp_path / "a", tp, pp, gradients), before, atol=1e-9, rtol=2e-7)
    ends = ["final_proj.weight", "final_norm.weight"]
    assert list(ranks(tmp_path / "a", tp, pp)[0, pp - 1]["model"])[-2:] == (ends if pp == 1 else ends[::-1])

    reshard.convert(tmp_path / "a", tmp_path / "b", to="picotron", tp=2, pp=2)
    for ours, theirs in zip(ranks(tmp_path / "b", 2, 2).values(), ranks(real / "native", 2, 2).values()):
        assert ours["optimizer"].pop("param_groups") == theirs["optimizer"].pop("param_groups")
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_without_the_moments_the_step_differs(real, native, tmp_path, gradients):
    settings = {"betas": "0.8,0.9", "trained_steps": 0}
    reshard.convert(native, tmp_path / "a", to="picotron", drop=["optimizer.*"], set=settings)
    saved = ranks(tmp_path / "a", 1, 1)[0, 0]
    [group] = saved["optimizer"]["param_groups"]
    assert (group["lr"], group["betas"], saved["trained_steps"], saved["trained_tokens"]) == (2e-4, (0.8, 0.9), 0, 384)
    with pytest.raises(AssertionError):
        before = stepped(native, 2, 2, gradients)
        torch.testing.assert_close(stepped(tmp_path / "a", 1, 1, gradients), before, atol=1e-5, rtol=0)


def test_a_cast_spares_the_moments_and_a_frozen_weight_has_none(native, tmp_path):
    for t in (0, 1):
        edit(native, lambda saved: saved["optimizer"]["state"].pop(0), t, p=0)
        edit(native, lambda saved: saved["optimizer"]["state"][1].update(step=11), t, p=0)
    reshard.convert(native, tmp_path / "a", to="picotron", dtype="bf16")
    saved = ranks(tmp_path / "a", 1, 1)[0, 0]
    state = saved["optimizer"]["state"]
    assert {weight.dtype for weight in saved["model"].values()} == {torch.bfloat16}
    assert (min(state), state[1]["step"], state[2]["step"], state[1]["exp_avg"].dtype) == (1, 11, 3, torch.float32)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", PLAIN | {"tie_word_embeddings": True}), ("mistral", {"head_dim": 12, "vocab_size": 102})],
)
def test_other_models_keep_their_logits(tiny, tmp_path, family, changes):
    source = tiny(family, **changes)
    reshard.convert(source, tmp_path / "a", to="picotron", tp=2, pp=2, set={"lr": 1e-3})
    state = models.tensors(source)
    for (t, _), saved in ranks(tmp_path / "a", 2, 2).items():
        whole = {name: state.get(hf_name(name), state["model.embed_tokens.weight"]) for name in saved["model"]}
        models.assert_same(saved["model"], {name: part(name, tensor, t, 2) for name, tensor in whole.items()})
    reshard.convert(tmp_path / "a", tmp_path / "b", config=source)
    assert not models.config_of(tmp_path / "b")["tie_word_embeddings"]
    assert torch.equal(models.logits(tmp_path / "b"), models.logits(source))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"mlp_bias": True}, {}, "has biases"),
        ({"head_dim": 16}, {}, "head_dim is 16"),
        ({"hidden_act": "gelu"}, {}, "hidden_act"),
        ({}, {"tp": 4}, "valid sizes: 1, 2"),
        ({}, {"dtype": "fp8"}, "no place for FP8"),
        ({}, {"pp": 4}, "more than the 3 layers"),
        ({}, {"set": {}}, "--set lr=3e-4"),
        ({}, {"set": {"lr": "nan"}}, "--set lr takes"),
        ({}, {"set": {"lr": 1, "betas": "0.9"}}, "--set betas takes"),
        ({}, {"set": {"lr": 1, "trained_steps": "1.5"}}, "--set trained_steps takes"),
    ],
)
def test_what_picotron_cannot_hold_is_refused(tiny, tmp_path, changes, options, message):
    with pytest.raises(InputError, match=message):
        reshard.convert(tiny("llama", **PLAIN | changes), tmp_path, **{"to": "picotron", "set": {"lr": 1}} | options)


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(models.config_of(folder) | changes))


@pytest.mark.parametrize(
    "rope", [{"rope_scaling": {"type": "linear", "factor": 2.0}}, {"rope_parameters": {"rope_type": "llama3"}}]
)
def test_rope_scaling_is_refused(real, tmp_path, rope):
    source = models.write(tmp_path / "a", models.tensors(real / "hf"), models.config_of(real / "hf") | rope)
    with pytest.raises(InputError, match="rope scaling"):
        reshard.convert(source, tmp_path / "b", to="picotron", set={"lr": 1})
    reshard.convert(source, tmp_path / "b", to="picotron", set={"lr": 1}, config=real / "hf")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / file_name(1, 2, 1, 2)).unlink(), "lacks rank files:\n.*=1_2_pp_rank_world_size=1_2"),
        (lambda f: (f / file_name(0, 1, 0, 1)).touch(), "tp 1 x pp 1 and tp 2 x pp 2"),
        (lambda f: (f / file_name(2, 2, 0, 2)).touch(), "more rank files than the 4 of its save"),
        (lambda f: (f / file_name(0, 2, 0, 2)).write_bytes(b"PK"), "cut short"),
        (lambda f: (f / "config.json").unlink(), "does not record the number of heads"),
        (lambda f: configure(f, num_key_value_heads=2), "other shapes"),
        (lambda f: configure(f, num_key_value_heads=1), "does not match its config"),
        (lambda f: configure(f, num_hidden_layers=6), "missing"),
        (lambda f: configure(f, num_hidden_layers=4), "config"),
        (lambda f: edit(f, lambda s: s.update(trained_steps=4)), "another trained_steps"),
        (lambda f: edit(f, lambda s: s.update(model=[])), "no state dict"),
        (lambda f: edit(f, lambda s: s.update(optimizer=[1])), "damaged optimizer"),
        (lambda f: edit(f, lambda s: s["optimizer"]["param_groups"][0].update(lr=1.0)), "another param_group"),
        (lambda f: edit(f, lambda s: s["optimizer"]["state"].pop(3)), "(?s)optimizer's exp_avg.*missing"),
        (lambda f: edit(f, lambda s: s["optimizer"]["state"][3].update(exp_avg=torch.ones(2))), "other shapes"),
    ],
)
def test_damaged_checkpoints_are_refused(native, tmp_path, damage, message):
    damage(native)
    with pytest.raises(InputError, match=message):
        reshard.convert(native, tmp_path / "out")


def test_state_that_cannot_be_placed_or_is_partial_must_be_dropped(native, tmp_path):
    with pytest.raises(InputError, match="incomplete"):
        reshard.convert(native, tmp_path / "out", to="picotron", drop=["optimizer.exp_avg.*"])
    for t, p in ranks(native, 2, 2):
        edit(native, lambda saved: saved["optimizer"]["param_groups"].append({"params": []}), t, p)
    with pytest.raises(InputError, match=r"--drop 'optimizer\.\*'"):
        reshard.convert(native, tmp_path / "out")
    reshard.convert(native, tmp_path / "out", drop=["optimizer.*"])


def test_a_pickle_with_any_byte_changed_is_read_or_refused(native, tmp_path):
    file, rng = native / file_name(1, 2, 1, 2), random.Random(0)
    members = members_of(file.read_bytes())
    name = next(iter(members))
    for _ in range(40):
        data = bytearray(members[name])
        data[rng.randrange(len(data))] = rng.choice(b"\0\1\2\3N]})K")
        file.write_bytes(zipped(members | {name: bytes(data)}))
        with suppress(InputError):
            reshard.convert(native, tmp_path / "out", to="picotron", dry_run=True)


def test_copies_of_a_moment_are_compared(native, tmp_path):
    edit(native, lambda saved: saved["optimizer"]["state"][0]["exp_avg"].add_(1))
    with pytest.raises(ValuesError, match="input_layernorm"):
        reshard.convert(native, tmp_path / "out", to="picotron")
