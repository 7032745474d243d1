"""The deepseek layout, judged by the files of DeepSeek's own script, an independent slicer, and transformers."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from tests.support import deepseek, models
from tests.support.outside import sample

SMALL = deepseek.V3 | {
    "vocab_size": 104,
    "hidden_size": 144,
    "intermediate_size": 1024,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "q_lora_rank": 72,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 96,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "quantization_config": deepseek.BLOCK_FP8,
}
VARIANTS = {
    "v3": {},
    "kimi": {"model_type": "kimi_k2", "num_nextn_predict_layers": 0, "n_group": 1, "topk_group": 1},
    "v2": {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "num_nextn_predict_layers": 0,
        "q_lora_rank": None,
        "topk_method": "greedy",
        "scoring_func": "softmax",
        "norm_topk_prob": False,
    },
    "v32": {
        "model_type": "deepseek_v32",
        "architectures": ["DeepseekV32ForCausalLM"],
        "index_n_heads": 4,
        "index_head_dim": 48,
        "index_topk": 5,
    },
}
RENAMES = {
    "embed_tokens": "embed",
    "lm_head": "head",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attn",
    "mlp": "ffn",
    "q_proj": "wq",
    "q_a_proj": "wq_a",
    "q_a_layernorm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_a_proj_with_mqa": "wkv_a",
    "kv_a_layernorm": "kv_norm",
    "kv_b_proj": "wkv_b",
    "o_proj": "wo",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "e_score_correction_bias": "bias",
    "weight_scale_inv": "scale",
}


def by_hand(state, rank, count):
    held = {}
    for name, tensor in state.items():
        expert = re.search(r"\.experts\.(\d+)\.", name)
        if name.startswith("model.layers.2.") or (expert and int(expert[1]) // (12 // count) != rank):
            continue
        if not expert and re.search(r"embed_tokens|lm_head|\.(q|q_b|kv_b|gate|up|o|down)_proj", name):
            tensor = tensor.chunk(count, 1 if re.search(r"\.(o|down)_proj", name) else 0)[rank]
        held[".".join(RENAMES.get(word, word) for word in name.removeprefix("model.").split("."))] = tensor
    return held


def assert_ranks(folder, state, count):
    assert len(list(folder.glob("*.safetensors"))) == count
    for rank in range(count):
        models.assert_same(load_file(folder / f"model{rank}-mp{count}.safetensors"), by_hand(state, rank, count))


def without_mtp(state):
    return {name: tensor for name, tensor in state.items() if not name.startswith("model.layers.2.")}


@pytest.fixture(scope="module")
def state():
    return deepseek.random_state(SMALL)


@pytest.fixture(scope="module")
def small(state, tmp_path_factory):
    return models.write(tmp_path_factory.mktemp("small"), state, SMALL)


@pytest.fixture(scope="module")
def two_ranks(small, tmp_path_factory):
    reshard.convert(small, folder := tmp_path_factory.mktemp("ranks"), to="deepseek", tp=2)
    return folder


def test_the_files_equal_those_of_deepseeks_script(tmp_path):
    theirs = sample("deepseek-fp8-mp2")
    reshard.convert(theirs / "hf", tmp_path, to="deepseek", tp=2)
    assert models.contents(theirs / "native").items() <= models.contents(tmp_path).items()


def test_the_scripts_files_merge_back_to_their_source(tmp_path):
    theirs = sample("deepseek-fp8-mp2")
    reshard.convert(theirs / "native", tmp_path, config=theirs / "hf")
    models.assert_same(models.tensors(tmp_path), models.tensors(theirs / "hf"))
    assert models.config_of(tmp_path) == models.config_of(theirs / "hf")


def test_the_scripts_files_dequantise_to_a_model_that_transformers_runs(tmp_path):
    theirs = sample("deepseek-fp8-mp2")
    reshard.convert(theirs / "native", tmp_path / "ours", config=theirs / "hf", dtype="bf16")
    expected = deepseek.dequantised_state(models.tensors(theirs / "hf"))
    models.assert_same(models.tensors(tmp_path / "ours"), expected)
    config = {key: value for key, value in models.config_of(theirs / "hf").items() if key != "quantization_config"}
    assert models.config_of(tmp_path / "ours") == config
    tokens = torch.tensor([[0, 5, 71, 17, 42]])
    ours, plain = models.load(tmp_path / "ours"), models.load(models.write(tmp_path / "plain", expected, config))
    assert torch.equal(ours(tokens).logits, plain(tokens).logits)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_is_cut_recut_and_merged(variant, tmp_path):
    state = deepseek.random_state(config := SMALL | VARIANTS[variant])
    reshard.convert(models.write(tmp_path / "hf", state, config), tmp_path / "4", to="deepseek", tp=4)
    assert_ranks(tmp_path / "4", state, 4)
    reshard.convert(tmp_path / "4", tmp_path / "2", to="deepseek", tp=2)
    assert_ranks(tmp_path / "2", state, 2)
    reshard.convert(tmp_path / "2", tmp_path / "back")
    models.assert_same(models.tensors(tmp_path / "back"), without_mtp(state))


@pytest.mark.parametrize("variant", ["v2", "v3", "v32"])
def test_the_inference_config_alone_describes_the_same_model(variant, tmp_path):
    config = SMALL | VARIANTS[variant] | {"num_nextn_predict_layers": 0}
    state = deepseek.random_state(config)
    reshard.convert(models.write(tmp_path / "hf", state, config), tmp_path / "2", to="deepseek", tp=2)
    (tmp_path / "2/config.json").unlink()
    reshard.convert(tmp_path / "2", tmp_path / "back", dtype="bf16")
    del config["quantization_config"]
    expected = models.logits(models.write(tmp_path / "plain", deepseek.dequantised_state(state), config))
    assert torch.equal(models.logits(tmp_path / "back"), expected)


def test_casts_happen_in_the_same_pass(small, state, tmp_path):
    reshard.convert(small, tmp_path / "bf16", to="deepseek", tp=4, dtype="bf16")
    assert_ranks(tmp_path / "bf16", plain := deepseek.dequantised_state(state), 4)
    assert json.loads((tmp_path / "bf16/inference-config.json").read_text())["dtype"] == "bf16"
    reshard.convert(tmp_path / "bf16", tmp_path / "fp8", to="deepseek", tp=2, dtype="fp8")
    for name in [name for name in plain if state[name].dtype == deepseek.FP8]:
        plain[name], plain[name + "_scale_inv"] = deepseek.quantised(plain[name])
    assert_ranks(tmp_path / "fp8", plain, 2)


def test_v32_is_quantised_with_powers_of_two(tmp_path):
    config = SMALL | VARIANTS["v32"] | {"quantization_config": None}
    plain = deepseek.dequantised_state(deepseek.random_state(config))
    reshard.convert(models.write(tmp_path / "hf", plain, config), tmp_path / "out", to="deepseek", dtype="fp8")
    stored = models.tensors(tmp_path / "out")
    codes, scales = deepseek.quantised(plain["model.layers.1.self_attn.indexer.wk.weight"], powers_of_two=True)
    expected = {"layers.1.attn.indexer.wk.weight": codes, "layers.1.attn.indexer.wk.scale": scales}
    models.assert_same({name: stored[name] for name in expected}, expected)
    assert json.loads((tmp_path / "out/inference-config.json").read_text())["scale_fmt"] == "ue8m0"


def test_bare_exponents_become_numbers(state, tmp_path):
    scales = {name: 2 ** tensor.log2().ceil() for name, tensor in state.items() if "scale_inv" in name}
    exponents = {name: (tensor.log2() + 127).to(torch.uint8) for name, tensor in scales.items()}
    reshard.convert(models.write(tmp_path / "hf", state | exponents, SMALL), tmp_path / "out", to="deepseek", tp=2)
    assert_ranks(tmp_path / "out", state | scales, 2)


def test_mtp_layers_are_kept_or_listed_as_dropped(small, state, tmp_path):
    reshard.convert(small, tmp_path / "ranks", tp=2, ep=2, pp=2)
    last = load_file(tmp_path / "ranks/shard-00004-model-00001-of-00001.safetensors")
    assert {name.split(".")[2] for name in last if ".layers." in name} == {"1", "2"}
    reshard.convert(tmp_path / "ranks", tmp_path / "back")
    models.assert_same(models.tensors(tmp_path / "back"), state)
    assert models.config_of(tmp_path / "back")["num_nextn_predict_layers"] == 1
    dropped = reshard.convert(small, tmp_path / "out", to="deepseek").dropped
    gone = {name for name in state.keys() - without_mtp(state).keys() if "scale_inv" not in name}
    assert {entry["name"] for entry in dropped} == gone
    assert models.config_of(tmp_path / "out")["num_nextn_predict_layers"] == 0


def test_a_config_that_counts_absent_mtp_layers_is_corrected(small, tmp_path):
    reshard.convert(small, tmp_path, drop=["model.layers.2.*"])
    assert models.config_of(tmp_path)["num_nextn_predict_layers"] == 0


def test_the_released_model_is_planned_from_its_headers(tmp_path):
    assert deepseek.write_sparse(tmp_path / "hf") == (91_991, 688_574_839_360)
    report = reshard.convert(tmp_path / "hf", tmp_path / "out", to="deepseek", tp=16, dry_run=True)
    assert 1 <= report.bytes_read / 673_150_611_808 < 1.001
    assert 0 < report.bytes_written - 16 * 43_139_382_208 < 16 * 1_000_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 8}, "does not divide 12 experts\nvalid sizes: 1, 2, 4$"),
        ({"tp": 3}, "does not divide 16 attention heads.*\nvalid sizes: 1, 2, 4$"),
        ({"tp": 4, "ep": 2}, "--ep is 4"),
        ({"set": {"inference_config": "maybe"}}, "yes or no"),
        ({"drop": ["model.layers.1.mlp.experts.7.*"]}, r"missing:\n.*experts.7.gate_proj"),
    ],
)
def test_refused_options(small, tmp_path, options, message):
    with pytest.raises(reshard.InputError, match=message):
        reshard.convert(small, tmp_path / "out", to="deepseek", **options)
    assert not (tmp_path / "out").exists()


def test_a_cut_inside_a_block_needs_dequantising(tmp_path):
    state = deepseek.random_state(config := SMALL | {"intermediate_size": 768})
    source = models.write(tmp_path / "hf", state, config)
    with pytest.raises(reshard.InputError, match=r"inside an FP8 block.*--dtype bf16.*\nvalid sizes: 1, 2$"):
        reshard.convert(source, tmp_path / "out", to="deepseek", tp=4)
    reshard.convert(source, tmp_path / "out", to="deepseek", tp=4, dtype="bf16")
    assert_ranks(tmp_path / "out", deepseek.dequantised_state(state), 4)


@pytest.mark.parametrize("change", [{"norm_topk_prob": False}, {"rope_scaling": {"type": "linear", "factor": 2}}])
def test_a_model_that_the_inference_code_would_run_wrongly(state, tmp_path, change):
    source = models.write(tmp_path / "hf", state, SMALL | change)
    with pytest.raises(reshard.InputError, match=r"cannot run a model with .*inference_config=no"):
        reshard.convert(source, tmp_path / "out", to="deepseek")
    reshard.convert(source, tmp_path / "out", to="deepseek", set={"inference_config": "no"})
    assert not (tmp_path / "out/inference-config.json").exists()


def edit(change):
    def damage(folder):
        held = load_file(path := folder / "model1-mp2.safetensors")
        change(held)
        save_file(held, path)

    return damage


def lose_an_expert(held):
    for name in [name for name in held if ".experts.9." in name]:
        del held[name]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model1-mp2.safetensors").unlink(), "lacks rank files:\n  model1-mp2"),
        (lambda folder: (folder / "model0-mp1.safetensors").touch(), "for 1 and 2 ranks"),
        (lambda folder: (folder / "model2-mp2.safetensors").touch(), "more rank files"),
        (lambda folder: [path.unlink() for path in folder.glob("*config.json")], "has no config; --config"),
        (edit(lose_an_expert), "missing:\n  layers.1.ffn.experts.9.w1.weight in model1-mp2"),
        (edit(lambda held: held.pop("layers.0.attn.wo.scale")), "no scale.*\n  layers.0.attn.wo.weight"),
        (edit(lambda held: held["layers.0.attn.wkv_a.scale"].mul_(2)), "copies of .*kv_a_proj_with_mqa.* differ"),
    ],
)
def test_damaged_rank_files(two_ranks, tmp_path, damage, message):
    damage(source := shutil.copytree(two_ranks, tmp_path / "in", ignore=shutil.ignore_patterns("reshard.json")))
    with pytest.raises(reshard.ReshardError, match=message):
        reshard.convert(source, tmp_path / "out")
    assert not (tmp_path / "out/config.json").exists()


def test_a_config_with_fewer_layers_than_the_rank_files_is_refused(two_ranks, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(models.config_of(two_ranks) | {"num_hidden_layers": 1}))
    with pytest.raises(reshard.InputError, match=r"no place for these tensors:\s+layers\.1"):
        reshard.convert(two_ranks, tmp_path / "out", config=config)
