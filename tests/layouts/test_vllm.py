"""The vllm layout, judged by files that vLLM saved and by plain slicing. tests/peers/test_vllm.py runs vLLM itself."""

import shlex

import pytest
import torch

import reshard
from tests.support import deepseek, models, vllm_models
from tests.support.outside import sample

LAYER = "model.layers.0."


def edited(source, folder, **changes):
    return models.write(folder, models.tensors(source), models.config_of(source) | changes)


@pytest.mark.parametrize(("name", "ep"), [("llama-tp2", 1), ("qwen3-moe-tp2", 1), ("deepseek-v3-tp2-ep", 2)])
def test_samples_are_written_byte_for_byte(tmp_path, name, ep):
    folder = sample(f"vllm-{name}")
    reshard.convert(folder / "hf", tmp_path, to="vllm", tp=2, ep=ep)
    ours, theirs = models.contents(tmp_path), models.contents(folder / "native")
    assert ours.keys() - {"generation_config.json"} == theirs.keys()
    assert all(ours[file] == theirs[file] for file in theirs if file != "config.json")
    assert models.config_of(tmp_path).items() >= models.config_of(folder / "native").items()


def test_stages_and_a_tied_head(tiny, tmp_path):
    source = tiny("qwen2", num_hidden_layers=6)
    reshard.convert(source, tmp_path, to="vllm", tp=2, pp=4, max_shard_size="20KB")
    stages = [models.tensors(tmp_path, f"model-pp-{p}-tp-1-part-*") for p in range(4)]
    layers = [sorted({int(name.split(".")[2]) for name in stage if ".layers." in name}) for stage in stages]
    assert layers == [[0], [1, 2], [3, 4], [5]]
    ends = [sorted(name for name in stage if ".layers." not in name) for stage in stages]
    assert ends == [["model.embed_tokens.weight"], [], [], ["lm_head.weight", "model.norm.weight"]]
    padded = torch.cat([models.tensors(source)["model.embed_tokens.weight"][64:], torch.zeros(27, 48)])
    assert torch.equal(stages[3]["lm_head.weight"], padded)
    assert (tmp_path / "model-pp-1-tp-1-part-1.safetensors").exists()


def test_phi3_is_cut_differently_by_release(tiny):
    gate, up = models.tensors(tiny("phi3"))[key := LAYER + "mlp.gate_up_proj.weight"].chunk(2)
    # 0.3 is what YAML makes of 0.30.
    new, old = (reshard.load(tiny("phi3"), to="vllm", tp=2, rank=0, set={"version": v}) for v in ("0.36.0", 0.3))
    assert torch.equal(new[key], gate)
    assert torch.equal(old[key], torch.cat([gate[:40], up[:40]]))


@pytest.mark.parametrize("ep", [1, 2])
def test_gpt_oss_adds_its_expert_bias_once(tmp_path, ep):
    source = vllm_models.save(tmp_path, "gpt_oss")
    key = LAYER + "mlp.experts.routed_experts.w2_bias"
    first, second = (reshard.load(source, to="vllm", tp=2, ep=ep, rank=rank)[key] for rank in range(2))
    whole = models.tensors(source)[LAYER + "mlp.experts.down_proj_bias"]
    assert torch.equal(first + second if ep == 1 else torch.cat([first, second]), whole)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    return vllm_models.save_fp8(tmp_path_factory.mktemp("fp8"), "qwen3_moe", torch.bfloat16, num_hidden_layers=1)


def test_block_fp8(fp8, tmp_path):
    reshard.convert(fp8, tmp_path, to="vllm", tp=2)
    whole, rank = models.tensors(fp8), models.tensors(tmp_path, "model-rank-1-*")
    for leaf, dtype in (("weight", torch.float8_e4m3fn), ("weight_scale_inv", torch.float32)):
        experts = [
            torch.cat([whole[f"{LAYER}mlp.experts.{e}.{x}_proj.{leaf}"].float().chunk(2)[1] for x in ("gate", "up")])
            for e in range(4)
        ]
        key = f"{LAYER}mlp.experts.routed_experts.w13_{leaf}"
        models.assert_same({key: rank[key]}, {key: torch.stack(experts).to(dtype)})
    unset = rank[LAYER + "self_attn.attn.prob_scale"]
    assert (unset.dtype, unset.shape, unset.item()) == (torch.bfloat16, (), -1)
    assert models.config_of(tmp_path)["quantization_config"]["modules_to_not_convert"] == [LAYER + "mlp.gate"]
    with pytest.raises(reshard.DoesNotFitError, match=r"(?s)FP8 block.*valid sizes: 1, 2$"):
        reshard.convert(fp8, tmp_path / "4", to="vllm", tp=4)


def test_an_f32_model_is_quantised_on_the_way(fp8, tmp_path):
    reshard.convert(fp8, tmp_path / "f32", dtype="fp32")
    reshard.convert(tmp_path / "f32", tmp_path / "fp8", dtype="fp8")
    for name, options in (("f32", {"dtype": "fp8"}), ("fp8", {})):
        reshard.convert(tmp_path / name, tmp_path / f"{name}-out", to="vllm", tp=2, **options)
    direct, stepwise = (models.tensors(tmp_path / name, "model-rank-1-*") for name in ("f32-out", "fp8-out"))
    models.assert_same(direct, stepwise)
    assert direct["lm_head.weight"].dtype == torch.bfloat16
    assert models.config_of(tmp_path / "f32-out")["dtype"] == "bfloat16"


def test_deepseek_loses_its_prediction_layer_and_spells_out_its_routing(tmp_path):
    config = (
        deepseek.V3
        | vllm_models.CONFIGS["deepseek_v3"]
        | {
            "quantization_config": deepseek.BLOCK_FP8,
            "q_lora_rank": 128,
            "moe_intermediate_size": 128,
            "intermediate_size": 256,
        }
    )
    silent = {key: value for key, value in config.items() if key not in ("topk_method", "scoring_func")}
    report = reshard.convert(
        models.write(tmp_path / "hf", deepseek.random_state(config), silent), tmp_path / "out", to="vllm"
    )
    assert report.dropped and not any(".layers.3." in name for name in models.tensors(tmp_path / "out"))
    said = {"num_nextn_predict_layers": 0, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    assert models.config_of(tmp_path / "out").items() >= said.items()


def test_the_serve_command(tiny, tmp_path, s3, gcs):
    def command(folder, **options):
        loader = reshard.convert(tiny("mixtral"), folder, to="vllm", dry_run=True, **options).loader
        return shlex.split(loader.partition(": ")[2])

    folder = tmp_path / "it's $(here)"
    flags = [
        "--tensor-parallel-size",
        "2",
        "--pipeline-parallel-size",
        "3",
        "--enable-expert-parallel",
        "--dtype",
        "float32",
    ]
    assert command(folder, tp=2, pp=3, ep=2) == ["vllm", "serve", str(folder), "--load-format", "sharded_state", *flags]
    assert command(s3.url, dst_option=s3.options)[2:5] == [s3.url, "--load-format", "runai_streamer_sharded"]
    assert command(gcs.url, dst_option=gcs.options)[2:5] == ["DIR", "--load-format", "sharded_state"]


def test_overwriting_leaves_no_stale_part(tiny, tmp_path):
    reshard.convert(tiny(), tmp_path, to="vllm", tp=4, max_shard_size="10KB")
    (tmp_path / "reshard.json").unlink()
    reshard.convert(tiny(), tmp_path, to="vllm", tp=2, overwrite=True)
    assert sorted(file.name for file in tmp_path.glob("*.safetensors")) == [
        f"model-rank-{rank}-part-0.safetensors" for rank in range(2)
    ]
    with pytest.raises(reshard.InputError, match="does not read it"):
        reshard.convert(tmp_path, tmp_path / "back")


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("llama", {}, {"set": {"version": "0.33"}}, "no checked key set for vLLM 0.33.*0.36 or 0.30"),
        ("llama", {}, {"set": {"version": "0.30"}, "pp": 2}, "same names"),
        ("llama", {}, {"tp": 3}, "valid sizes: 1, 2, 4"),
        ("mixtral", {}, {"tp": 4, "ep": 2}, "--ep is 1 or 4"),
        ("gpt_oss", {}, {"tp": 4}, "4 does not divide 2 KV heads"),
        ("gptj", {}, {}, "0.36 has no checked key set for gptj; --set version=0.30"),
        ("gemma2", {"tie_word_embeddings": False}, {}, "tie_word_embeddings off"),
        ("qwen2", {"head_dim": 16}, {"set": {"version": "0.30"}}, "do not add up"),
        ("qwen3", {"attention_bias": True}, {}, "attention_bias on"),
        ("gpt_neox", {}, {"dtype": "fp8"}, "FP8|fp8"),
    ],
)
def test_what_has_no_checked_key_set_is_refused(tmp_path, family, changes, options, message):
    source = vllm_models.save(tmp_path / "hf", family, **changes)
    with pytest.raises(reshard.InputError, match=message):
        reshard.convert(source, tmp_path / "out", to="vllm", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("changes", [{"model_type": "granite"}, {"architectures": ["LlamaModel"]}])
def test_another_model_class_is_refused(tiny, tmp_path, changes):
    with pytest.raises(reshard.InputError, match="checked only for LlamaForCausalLM"):
        reshard.convert(edited(tiny(), tmp_path / "hf", **changes), tmp_path / "out", to="vllm", family="llama")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation_scheme": "static"}, "only fp8 in blocks"),
        ({"ignored_layers": [LAYER + "self_attn.o_proj"]}, "lists"),
    ],
)
def test_other_quantisation_is_refused(fp8, tmp_path, changes, message):
    source = edited(fp8, tmp_path / "hf", quantization_config=deepseek.BLOCK_FP8 | changes)
    with pytest.raises(reshard.InputError, match=message):
        reshard.convert(source, tmp_path / "out", to="vllm")
