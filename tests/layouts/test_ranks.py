"""The ranks layout, judged by an independent slicer, PyTorch's own merge, and transformers."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

import reshard
from tests.support import models
from tests.support.outside import hub_model

BUFFER = re.compile(r"\.attn\.bias$")


def segments(state, config):
    """The fused tensors that the layout holds apart."""
    apart = {}
    for name, tensor in state.items():
        if "c_attn" in name:
            apart |= {f"{name}.{x}": part for x, part in zip("qkv", tensor.chunk(3, -1))}
        elif "qkv_proj" in name:
            kv = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
            apart |= {f"{name}.{x}": part for x, part in zip("qkv", tensor.split([config["hidden_size"], kv, kv]))}
        elif "gate_up_proj" in name:
            apart |= {f"{name}.{x}": part for x, part in zip(("gate", "up"), tensor.chunk(2))}
        elif not BUFFER.search(name):
            apart[name] = tensor
    return apart


def slice_by_hand(state, config, tp, pp, ep, t, p):
    layers = config.get("num_hidden_layers") or config["n_layer"]
    mine = torch.arange(layers).tensor_split(pp)[p].tolist()
    tied = not any(re.match("lm_head|embed_out", name) for name in state)
    rank = {}
    for name, tensor in segments(state, config).items():
        layer, expert = re.search(r"\b(?:layers|h)\.(\d+)\.", name), re.search(r"experts\.(\d+)\.", name)
        embedding = re.search("embed_tokens|embed_in|wte", name)
        stages = {0, pp - 1} if embedding and tied else {0} if embedding or "wpe" in name else {pp - 1}
        if not (int(layer[1]) in mine if layer else p in stages):
            continue
        n, r = (tp // ep, t // ep) if expert else (tp, t)
        if expert and int(expert[1]) * ep // (config.get("num_local_experts") or config["num_experts"]) != t % ep:
            continue
        if re.search(r"[kv]_proj\.(weight|bias)$|qkv_proj\.weight\.[kv]", name) and config["num_key_value_heads"] < tp:
            n, r = config["num_key_value_heads"], t * config["num_key_value_heads"] // tp
        if re.search("c_attn|c_fc", name):
            tensor = tensor.chunk(n, -1)[r]
        elif re.search(r"(o_proj|down_proj|w2|dense|dense_4h_to_h)\.weight", name):
            tensor = tensor.chunk(n, 1)[r]
        elif embedding or re.search(
            r"c_proj\.weight|([qkv]|gate|up)_proj|w1|w3|_value|h_to_4h|lm_head|embed_out", name
        ):
            tensor = tensor.chunk(n, 0)[r]
        rank[name] = tensor
    return rank


def check_cut_recut_merge(source, out, first, second):
    state, config = models.tensors(source), models.config_of(source)
    for folder, origin, (tp, pp, ep) in ((out / "a", source, first), (out / "b", out / "a", second)):
        reshard.convert(origin, folder, to="ranks", tp=tp, pp=pp, ep=ep)
        assert len(list(folder.glob("*.safetensors"))) == tp * pp
        for p in range(pp):
            for t in range(tp):
                file = folder / f"shard-{1 + p * tp + t:05}-model-00001-of-00001.safetensors"
                models.assert_same(load_file(file), slice_by_hand(state, config, tp, pp, ep, t, p))
    (out / "torch").mkdir()
    consolidate_safetensors_files(str(out / "a"), str(out / "torch"), dict.fromkeys(segments(state, config), 1))
    models.assert_same(models.tensors(out / "torch"), segments(state, config))
    reshard.convert(out / "b", out / "merged")
    models.assert_same(models.tensors(out / "merged"), {n: t for n, t in state.items() if not BUFFER.search(n)})
    assert torch.equal(models.logits(out / "merged"), models.logits(source))
    assert reshard.diff(source, out / "a").equal


@pytest.mark.parametrize("family", models.CONFIGS)
def test_every_family(tiny, tmp_path, family):
    ep = 2 if "moe" in family or family == "mixtral" else 1
    check_cut_recut_merge(tiny(family), tmp_path, (4, 2, ep), (2, 3, 1))


@pytest.mark.parametrize(("repo", "first"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 3), ("openai-community/gpt2", 4)])
def test_real_models(tmp_path, repo, first):
    check_cut_recut_merge(hub_model(repo), tmp_path, (first, 2, 1), (3, 4, 1))


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_fused_experts_are_read_and_can_be_written(tiny, tmp_path, family):
    models.load(tiny(family)).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in models.tensors(tmp_path / "fused"))
    reshard.convert(tmp_path / "fused", tmp_path / "ranks", tp=4, ep=4)
    reshard.convert(tmp_path / "ranks", tmp_path / "separate")
    models.assert_same(models.tensors(tmp_path / "separate"), models.tensors(tiny(family)))
    reshard.convert(tmp_path / "ranks", tmp_path / "again", set={"experts": "fused"})
    models.assert_same(models.tensors(tmp_path / "again"), models.tensors(tmp_path / "fused"))


def test_pytorch_loads_the_ranks(tiny, tmp_path):
    import torch.distributed.checkpoint as dcp

    reshard.convert(tiny(), tmp_path, tp=4, pp=2)
    state = {name: torch.zeros_like(tensor) for name, tensor in models.tensors(tiny()).items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)), no_dist=True)
    models.assert_same(state, models.tensors(tiny()))


def test_pytorchs_own_rank_files(tmp_path):
    from tests.support.outside import sample

    folder = sample("dcp-safetensors-4-ranks")
    reshard.convert(folder / "native", tmp_path, config=folder / "hf")
    models.assert_same(models.tensors(tmp_path), models.tensors(folder / "hf"))
