"""The meta layout, judged by the files of Meta's model class and by a forward pass written Meta's way."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reshard
from reshard.errors import InputError, ValuesError
from reshard.layouts.meta.params import _ffn_params
from tests.support import models
from tests.support.outside import sample

PLAIN = {"attention_bias": False, "mlp_bias": False, "head_dim": 12, "vocab_size": 100}


def load_ranks(folder):
    return [torch.load(file) for file in sorted(folder.glob("consolidated.*.pth"))]


def edit_params(folder, **changes):
    params = json.loads((folder / "params.json").read_text())
    (folder / "params.json").write_text(json.dumps(params | changes))


def meta_ffn_width(params):
    width = int(params.get("ffn_dim_multiplier", 1) * int(2 * 4 * params["dim"] / 3))
    return -(-width // params["multiple_of"]) * params["multiple_of"]


def meta_logits(folder, tokens):
    """Each rank's share is computed apart and summed, and adjacent channels rotate as complex numbers."""
    ranks, params = load_ranks(folder), json.loads((folder / "params.json").read_text())
    dim, size = params["dim"], params["dim"] // params["n_heads"]
    angles = torch.outer(torch.arange(len(tokens)), params["rope_theta"] ** -(torch.arange(0, size, 2) / size))

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (dim,), ranks[0][name + ".weight"], params["norm_eps"])

    def rotate(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

    def attend(x, w, at):
        q, k, v = ((x @ w[f"{at}.w{n}.weight"].T).unflatten(-1, (-1, size)).transpose(0, 1) for n in "qkv")
        heads = torch.nn.functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        return heads.transpose(0, 1).flatten(1) @ w[f"{at}.wo.weight"].T

    def feed(x, w, at):
        gate, down, up = (w[f"{at}.w{n}.weight"] for n in "123")
        assert len(gate) * len(ranks) == meta_ffn_width(params)
        return (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    parts = [w["tok_embeddings.weight"] for w in ranks]
    x = torch.cat(parts, 0 if parts[0].shape[1] == dim else 1)[tokens]
    for at in (f"layers.{n}" for n in range(params["n_layers"])):
        x = x + sum(attend(norm(x, f"{at}.attention_norm"), w, f"{at}.attention") for w in ranks)
        x = x + sum(feed(norm(x, f"{at}.ffn_norm"), w, f"{at}.feed_forward") for w in ranks)
    return torch.cat([norm(x, "norm") @ w["output.weight"].T for w in ranks], -1)


@pytest.fixture
def native(tmp_path):
    return shutil.copytree(sample("meta-llama3-tp2") / "native", tmp_path / "native", copy_function=shutil.copyfile)


def test_the_sample_is_read(native, tmp_path):
    hf = sample("meta-llama3-tp2") / "hf"
    report = reshard.convert(native, tmp_path / "out")
    models.assert_same(models.tensors(tmp_path / "out"), models.tensors(hf))
    assert torch.equal(models.logits(tmp_path / "out"), models.logits(hf))
    assert any("params.json" in note for note in report.notes)
    (native / "params.json").rename(tmp_path / "mine.json")
    for config in (tmp_path / "mine.json", hf):
        reshard.convert(native, tmp_path / "again", config=config, overwrite=True)
        assert torch.equal(models.logits(tmp_path / "again"), models.logits(hf))


def test_the_sample_is_written(native, tmp_path):
    reshard.convert(sample("meta-llama3-tp2") / "hf", tmp_path / "out", to="meta", tp=2)
    for ours, theirs in zip(load_ranks(tmp_path / "out"), load_ranks(native), strict=True):
        models.assert_same(ours, theirs)
    ours, theirs = (json.loads((folder / "params.json").read_text()) for folder in (tmp_path / "out", native))
    assert meta_ffn_width(ours) == meta_ffn_width(theirs)
    assert ours | {"ffn_dim_multiplier": 0} == theirs | {"ffn_dim_multiplier": 0}


@pytest.mark.parametrize(
    ("tp", "generation", "tied"), [(1, "llama3", False), (2, "llama3", True), (2, "llama2", False)]
)
def test_metas_arithmetic_gives_the_same_logits(tiny, tmp_path, tp, generation, tied):
    source = tiny(**PLAIN, tie_word_embeddings=tied)
    reshard.convert(source, tmp_path / "meta", to="meta", tp=tp, set={"generation": generation})
    logits = meta_logits(tmp_path / "meta", torch.tensor([1, 5, 99, 17, 42, 3, 64, 8]))
    torch.testing.assert_close(logits, models.logits(source)[0], atol=1e-4, rtol=0)
    reshard.convert(tmp_path / "meta", tmp_path / "back")
    models.assert_same(models.tensors(tmp_path / "back"), models.tensors(source))


def test_llama2_has_no_vocabulary_size_and_a_rope_buffer(native, tmp_path):
    ranks = load_ranks(native)
    columns = torch.cat([rank["tok_embeddings.weight"] for rank in ranks]).chunk(2, 1)
    for number, rank in enumerate(ranks):
        rank |= {"tok_embeddings.weight": columns[number], "rope.freqs": torch.ones(3)}
        torch.save(rank, native / f"consolidated.0{number}.pth")
    edit_params(native, vocab_size=-1)
    report = reshard.convert(native, tmp_path / "out")
    models.assert_same(models.tensors(tmp_path / "out"), models.tensors(sample("meta-llama3-tp2") / "hf"))
    assert "rope.freqs" in str(report.dropped)


@given(st.integers(1, 20000), st.integers(1, 100000))
def test_any_width_has_a_rule(dim, width):
    assert meta_ffn_width({"dim": dim, **_ffn_params(dim, width)}) == width


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "consolidated.01.pth").unlink(), r"lacks rank files:\s+consolidated.01.pth"),
        (lambda f: (f / "consolidated.00.pth").unlink(), "consolidated.00.pth is missing"),
        (
            lambda f: shutil.copy(f / "consolidated.01.pth", f / "consolidated.02.pth"),
            "than the 2 of its save.*different saves",
        ),
        (lambda f: (f / "params.json").unlink(), "no params.json.*--config"),
        (lambda f: edit_params(f, n_layers=4), r"missing:\s+layers"),
        (lambda f: edit_params(f, n_layers=2), r"no place for these tensors:\s+layers\.2"),
        (lambda f: edit_params(f, multiple_of=64), "other shapes"),
        (lambda f: edit_params(f, vocab_size=101), "2 does not divide 101"),
        (lambda f: edit_params(f, dim="wide"), "params.json.*dim"),
        (lambda f: edit_params(f, moe_args={"num_experts": 16}), "mixture of experts"),
        (lambda f: edit_params(f, vision_chunk_size=448), "vision"),
    ],
)
def test_bad_sources_are_refused(native, tmp_path, damage, message):
    damage(native)
    with pytest.raises(InputError, match=message):
        reshard.convert(native, tmp_path / "out")


def test_a_config_with_other_heads_and_the_same_shapes_is_refused(native, tmp_path):
    config = models.config_of(sample("meta-llama3-tp2") / "hf")
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"contradicts .*params.json: it gives heads 4, not 8"):
        reshard.convert(native, tmp_path / "out", config=tmp_path / "config.json")


def test_norms_that_differ_fail_the_run(native, tmp_path):
    rank = torch.load(native / "consolidated.01.pth")
    rank["norm.weight"][3] += 1
    torch.save(rank, native / "consolidated.01.pth")
    with pytest.raises(ValuesError, match=r"model\.norm\.weight"):
        reshard.convert(native, tmp_path / "out")
    reshard.convert(native, tmp_path / "out", trust_first_copy="model.norm.weight", overwrite=True)
    models.assert_same(models.tensors(tmp_path / "out"), models.tensors(sample("meta-llama3-tp2") / "hf"))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"attention_bias": True}, {}, "no place for"),
        ({"head_dim": 16}, {}, "hidden_size / heads"),
        ({"hidden_act": "gelu"}, {}, "hidden_act"),
        ({}, {"tp": 4}, "4 does not divide 2 KV heads"),
        ({}, {"dtype": "fp8"}, "--dtype bf16"),
        ({}, {"set": {"generation": "llama4"}}, "llama3 or llama2"),
    ],
)
def test_what_meta_cannot_run_is_refused(tiny, tmp_path, changes, options, message):
    with pytest.raises(InputError, match=message):
        reshard.convert(tiny(**PLAIN | changes), tmp_path, to="meta", **options)


def test_the_rope_scaling_of_a_model_inside_a_wrapper_is_kept(tiny, tmp_path):
    plain = tiny("llama", **PLAIN)
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    text = models.config_of(plain) | {"rope_parameters": rope | {"original_max_position_embeddings": 8192}}
    state = {f"language_model.{name}": tensor for name, tensor in models.tensors(plain).items()}
    source = models.write(tmp_path / "in", state, {"model_type": "llava", "text_config": text})
    reshard.convert(source, tmp_path / "out", to="meta")
    params = json.loads((tmp_path / "out/params.json").read_text())
    assert (params["rope_theta"], params.get("use_scaled_rope")) == (5e5, True)
