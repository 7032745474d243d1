"""FP8 in whole jobs: scales follow their weights, and casts equal the plain formulas and suit transformers."""

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

import reshard
from reshard.tensors import fp8_kernels
from tests.support import models
from tests.support.deepseek import BLOCK_FP8, FP8, dequantised_state, quantised

WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}
Q, DOWN = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.down_proj.weight"


def is_linear(name):
    return name.endswith(("_proj.weight", "_proj_with_mqa.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


def quantised_state(state):
    stored = dict(state)
    for name in filter(is_linear, state):
        stored[name], stored[name + "_scale_inv"] = quantised(state[name])
    return stored


def compressed(strategy):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": strategy}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


# The config, the axes that one scale spans, and the scales' shape.
COARSE = {
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, (0, 1), ()),
    "compressed tensor": (compressed("tensor"), (0, 1), (1,)),
    "compressed channel": (compressed("channel"), (1,), (-1, 1)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, (1,), (-1,)),
}


def coarse(folder, destination, kind):
    """A model with a scale per tensor or per channel, and what its weights are worth."""
    quantisation, axes, shape = COARSE[kind]
    plain = models.tensors(folder)
    stored = dict(plain)
    for name in filter(is_linear, plain):
        scales = plain[name].float().abs().amax(axes, keepdim=True) / 448
        stored[name], stored[name + "_scale"] = (plain[name].float() / scales).to(FP8), scales.reshape(shape)
        stored[name.replace("weight", "input_scale")] = scales.max() * 3
        plain[name] = (stored[name].float() * scales).bfloat16()
    models.write(destination, stored, models.config_of(folder) | {"quantization_config": quantisation})
    return stored, plain


@pytest.fixture
def blocks(tiny, tmp_path):
    folder = tiny("llama", "bfloat16", head_dim=128, **WHOLE_BLOCKS)
    state = quantised_state(models.tensors(folder))
    config = models.config_of(folder) | {"quantization_config": BLOCK_FP8}
    return models.write(tmp_path / "blocks", state, config), state, config


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen2", "mixtral", "qwen2_moe"])
def test_ragged_weights_both_ways(tiny, tmp_path, family):
    source = tiny(family, "bfloat16", intermediate_size=145)
    reshard.convert(source, tmp_path / "fp8", dtype="fp8")
    models.assert_same(models.tensors(tmp_path / "fp8"), expected := quantised_state(models.tensors(source)))
    reshard.convert(tmp_path / "fp8", tmp_path / "bf16", dtype="bf16")
    models.assert_same(models.tensors(tmp_path / "bf16"), dequantised_state(expected))
    assert "quantization_config" not in models.config_of(tmp_path / "bf16")


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {"head_dim": 128}),
        ("qwen2_moe", {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 384}),
    ],
)
def test_transformers_reads_what_is_quantised(tiny, tmp_path, family, sizes):
    source = tiny(family, "bfloat16", **WHOLE_BLOCKS, **sizes)
    reshard.convert(source, tmp_path / "fp8", dtype="fp8")
    reshard.convert(tmp_path / "fp8", tmp_path / "fp32", dtype="fp32")
    assert torch.equal(models.logits(tmp_path / "fp8"), models.logits(tmp_path / "fp32"))
    assert not torch.equal(models.logits(tmp_path / "fp8"), models.logits(source))
    plain = models.config_of(tmp_path / "fp8")["quantization_config"]["modules_to_not_convert"]
    assert ("lm_head" in plain, "model.layers.0.mlp.shared_expert_gate" in plain) == (True, family == "qwen2_moe")


def test_quantising_equals_transformers_own(tiny, tmp_path):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    source = tiny("llama", "bfloat16", head_dim=128, **WHOLE_BLOCKS)
    reshard.convert(source, tmp_path, dtype="fp8")
    quantiser, state = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config())), models.tensors(source)
    expected = state | quantiser.convert({name: state[name] for name in filter(is_linear, state)})
    models.assert_same(models.tensors(tmp_path), expected)


@pytest.mark.parametrize("store", ["local", "s3"])
def test_each_weight_is_read_and_quantised_once(tiny, tmp_path, monkeypatch, request, store):
    source, counts = (
        tiny("llama", "bfloat16", hidden_size=1024, intermediate_size=5120, num_hidden_layers=1, head_dim=128),
        [],
    )
    kernel = fp8_kernels.quantise
    monkeypatch.setattr(fp8_kernels, "quantise", lambda *given: counts.append(given[1].size) or kernel(*given))
    out, options = request.getfixturevalue("s3") if store == "s3" else (tmp_path / "ranks", {})
    report = reshard.convert(source, out, dtype="fp8", tp=2, ray="off", dst_option=options)
    state = models.tensors(source)
    assert sum(counts) == sum(state[name].numel() for name in filter(is_linear, state))
    assert report.bytes_read < 1.01 * report.source_bytes
    reshard.convert(out, tmp_path / "back", ray="off", src_option=options)
    models.assert_same(models.tensors(tmp_path / "back"), quantised_state(state))


@pytest.mark.parametrize("dtype", ["fp8", "fp16"])
def test_bytes_do_not_depend_on_the_budget(tiny, blocks, tmp_path, dtype):
    source = blocks[0] if dtype == "fp16" else tiny("llama", "bfloat16", head_dim=128, **WHOLE_BLOCKS)
    reshard.convert(source, tmp_path / "roomy", dtype=dtype, tp=2)
    reshard.convert(source, tmp_path / "tight", dtype=dtype, tp=2, memory="2MiB", workers=3)
    assert models.contents(tmp_path / "tight") == models.contents(tmp_path / "roomy")


def test_pytorch_merges_ranks_of_blocks(blocks, tmp_path):
    source, state, _ = blocks
    reshard.convert(source, tmp_path / "ranks", tp=2)
    (tmp_path / "merged").mkdir()
    consolidate_safetensors_files(str(tmp_path / "ranks"), str(tmp_path / "merged"), dict.fromkeys(state, 1))
    models.assert_same(models.tensors(tmp_path / "merged"), state)


@pytest.mark.parametrize("kind", COARSE)
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_coarse_scales_follow_their_weights(tiny, tmp_path, family, kind):
    stored, plain = coarse(tiny(family, "bfloat16"), tmp_path / "in", kind)
    reshard.convert(tmp_path / "in", tmp_path / "ranks", tp=2)
    rank, scales = load_file(tmp_path / "ranks/shard-00002-model-00001-of-00001.safetensors"), stored[DOWN + "_scale"]
    assert torch.equal(rank[DOWN + "_scale"], scales)
    assert torch.equal(rank[DOWN.replace("weight", "input_scale")], scales.max() * 3)
    if family == "llama":
        scales = stored[Q + "_scale"]
        assert torch.equal(rank[Q + "_scale"], scales[32:] if scales.numel() > 1 else scales)
    reshard.convert(tmp_path / "ranks", tmp_path / "back")
    models.assert_same(models.tensors(tmp_path / "back"), stored)
    report = reshard.convert(tmp_path / "ranks", tmp_path / "bf16", dtype="bf16")
    models.assert_same(models.tensors(tmp_path / "bf16"), plain)
    assert {entry["name"] for entry in report.dropped} == {name for name in stored if "input_scale" in name}


def test_coarse_scales_become_blocks(tiny, tmp_path):
    stored, plain = coarse(tiny("llama", "bfloat16"), tmp_path / "in", "compressed channel")
    reshard.convert(tmp_path / "in", tmp_path / "out", dtype="fp8")
    exact = plain | {name: stored[name].float() * stored[name + "_scale"] for name in filter(is_linear, plain)}
    models.assert_same(models.tensors(tmp_path / "out"), quantised_state(exact))
    assert BLOCK_FP8.items() <= models.config_of(tmp_path / "out")["quantization_config"].items()


def test_weights_with_their_own_scales_are_not_fused(tiny, tmp_path):
    coarse(tiny("qwen3_moe", "bfloat16"), tmp_path / "in", "tensor")
    with pytest.raises(reshard.InputError, match=r"each have their own \w*scale; --dtype bf16"):
        reshard.convert(tmp_path / "in", tmp_path / "out", set={"experts": "fused"})


def test_fused_experts_fuse_their_scales(tiny, tmp_path):
    source = tiny("qwen3_moe", "bfloat16", moe_intermediate_size=128, hidden_size=144)
    reshard.convert(source, tmp_path / "fused", dtype="fp8", set={"experts": "fused"})
    state, module = quantised_state(models.tensors(source)), "model.layers.1.mlp.experts"
    expected = [torch.cat([state[f"{module}.{e}.{x}_proj.weight_scale_inv"] for x in ("gate", "up")]) for e in range(4)]
    assert torch.equal(models.tensors(tmp_path / "fused")[f"{module}.gate_up_proj_scale_inv"], torch.stack(expected))
    reshard.convert(tmp_path / "fused", tmp_path / "apart")
    models.assert_same(models.tensors(tmp_path / "apart"), state)


@pytest.mark.parametrize("leaf", ["weight_scale_inv", "weight_scale", "scale"])
def test_any_architecture_keeps_its_scale_names_and_dequantises(blocks, tmp_path, leaf):
    _, state, config = blocks
    stored = {name.replace("weight_scale_inv", leaf): tensor for name, tensor in state.items()}
    source = models.write(tmp_path / "in", stored, config | {"model_type": "unheard_of"})
    reshard.convert(source, tmp_path / "same", dtype="fp8")
    models.assert_same(models.tensors(tmp_path / "same"), stored)
    reshard.convert(source, tmp_path / "bf16", dtype="bf16")
    models.assert_same(models.tensors(tmp_path / "bf16"), dequantised_state(state))


def test_scales_are_selected_and_dropped_with_their_weights(blocks, tmp_path):
    _, state, _ = blocks
    source = models.write(tmp_path / "in", state)
    reshard.convert(source, tmp_path / "out", select="model.layers.0.mlp", drop=["*.bias", "up_proj.weight"])
    assert set(models.tensors(tmp_path / "out")) == {
        f"{x}_proj.weight{y}" for x in ("gate", "down") for y in ("", "_scale_inv")
    }


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (None, f"no scale.*\n  {Q}"),
        (torch.ones(2, 4), rf"{Q} \[512, 256\] has \[2, 4\], not \[4, 2\]"),
        (torch.ones(()), r"has \[\], not \[4, 2\]"),
        (torch.ones(4, 2).int(), "scales of I32"),
    ],
)
def test_a_missing_or_misshapen_scale_is_refused(blocks, tmp_path, scales, message):
    _, state, config = blocks
    state = {name: tensor for name, tensor in (state | {Q + "_scale_inv": scales}).items() if tensor is not None}
    with pytest.raises(reshard.InputError, match=message):
        reshard.convert(models.write(tmp_path / "in", state, config), tmp_path / "out", dtype="bf16")


@pytest.mark.parametrize(
    "quantisation",
    [
        *({"quant_method": method} for method in ("gptq", "awq", "mxfp4", "unheard_of")),
        compressed("group"),
        compressed("channel") | {"format": "pack-quantized"},
        BLOCK_FP8 | {"expert_dtype": "fp4"},
    ],
)
def test_other_quantisations_are_only_moved(tiny, tmp_path, quantisation):
    state = models.tensors(tiny("llama"))
    source = models.write(
        tmp_path / "in", state, models.config_of(tiny("llama")) | {"quantization_config": quantisation}
    )
    for options in ({"tp": 2}, {"dtype": "bf16"}, {"dtype": "fp8"}):
        with pytest.raises(reshard.InputError, match=f"quantised with {quantisation['quant_method']}"):
            reshard.convert(source, tmp_path / "out", **options)
    reshard.convert(source, tmp_path / "out")
    models.assert_same(models.tensors(tmp_path / "out"), state)


def test_a_non_finite_weight_fails_the_job(tiny, tmp_path):
    state = {name: tensor.clone() for name, tensor in models.tensors(tiny("llama")).items()}
    state[DOWN][3, 7] = float("inf")
    with pytest.raises(reshard.ValuesError, match=DOWN):
        reshard.convert(
            models.write(tmp_path / "in", state, models.config_of(tiny("llama"))), tmp_path / "out", dtype="fp8"
        )
    assert not list(tmp_path.glob("out/*.safetensors"))


def test_quantising_needs_marked_weights(tiny, tmp_path):
    with pytest.raises(reshard.InputError, match="gpt2 family marks no weights"):
        reshard.convert(tiny("gpt2"), tmp_path / "out", dtype="fp8")
    with pytest.raises(reshard.InputError, match="--dtype fp8 needs"):
        reshard.convert(models.write(tmp_path / "in", {"w": torch.ones(2, 2)}), tmp_path / "out", dtype="fp8")


@pytest.mark.parametrize("dtype", ["fp8", "fp16"])
def test_cuda_gives_the_cpus_bytes_or_is_refused(tiny, blocks, tmp_path, dtype):
    source = blocks[0] if dtype == "fp16" else tiny("llama", "bfloat16")
    assert reshard.convert(source, tmp_path / "cpu", dtype=dtype, ray="off").device == "cpu"
    if torch.cuda.is_available():
        assert reshard.convert(source, tmp_path / "cuda", dtype=dtype, device="cuda", ray="off").device == "cuda"
        assert models.contents(tmp_path / "cuda") == models.contents(tmp_path / "cpu")
    else:
        with pytest.raises(reshard.InputError, match="no GPU"):
            reshard.convert(source, tmp_path / "cuda", dtype=dtype, device="cuda", ray="off")
