"""Megatron's two kinds of checkpoint from a Hugging Face folder, by plain torch slicing."""

import json
import re
from argparse import Namespace
from itertools import accumulate, product

import torch
import torch.distributed.checkpoint as dcp

from tests.support import models

TRACKER = "latest_checkpointed_iteration.txt"
PADDED = 112
FUSED = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "rope_theta": 1e4}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
DEEPSEEK = models.DECODER | {
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 28,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "max_position_embeddings": 163840,
    "rope_parameters": _YARN,
}
RENAMED = {
    "post_attention_layernorm": "pre_mlp_layernorm",
    r"self_attn\.o_proj": "self_attention.linear_proj",
    r"self_attn\.([qk])_norm": r"self_attention.\1_layernorm",
    r"(mlp|block_sparse_moe)\.gate\.": "mlp.router.",
    r"mlp\.shared_expert_gate\.": "mlp.shared_experts.gate_",
    r"shared_expert\.": "shared_experts.",
    "block_sparse_moe": "mlp",
    "down_proj|w2": "linear_fc2",
    r"model\.layers": "decoder.layers",
    r"model\.norm": "decoder.final_layernorm",
    r"model\.embed_tokens": "embedding.word_embeddings",
    "lm_head": "output_layer",
    "e_score_correction_bias": "expert_bias",
    r"self_attn\.(q|kv)_a_layernorm": r"self_attention.\1_layernorm",
    r"self_attn\.(q|kv)_a_proj(_with_mqa)?": r"self_attention.linear_\1_down_proj",
    r"self_attn\.(q|kv)_b_proj": r"self_attention.linear_\1_up_proj",
}


def save_model(folder, family, config):
    """With random router biases too, which are buffers."""
    model = models.build(family, config)
    for seed, (name, buffer) in enumerate(model.named_buffers()):
        if "correction_bias" in name:
            buffer.uniform_(-0.2, 0.2, generator=torch.Generator().manual_seed(seed))
    model.save_pretrained(folder)
    return folder


def _latent_args(config):
    same = {key: config[key] for key in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
    return same | {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "qk_head_dim": config["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": config["qk_rope_head_dim"],
        "rotary_scaling_factor": config["rope_parameters"]["factor"],
        "mscale_all_dim": config["rope_parameters"]["mscale_all_dim"],
        "num_experts": config["n_routed_experts"],
        "moe_layer_freq": [int(n >= config["first_k_dense_replace"]) for n in range(config["num_hidden_layers"])],
        "moe_shared_expert_intermediate_size": config["n_shared_experts"] * config["moe_intermediate_size"],
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_num_groups": config["n_group"],
        "moe_router_group_topk": config["topk_group"],
        "moe_router_topk_scaling_factor": config["routed_scaling_factor"],
    }


def args_of(hf, **changes):
    config = models.config_of(hf)
    kind, heads = config["model_type"], config["num_attention_heads"]
    layers = range(config["num_hidden_layers"])
    args = {
        "num_layers": len(layers),
        "hidden_size": config["hidden_size"],
        "ffn_hidden_size": config["intermediate_size"],
        "num_attention_heads": heads,
        "group_query_attention": True,
        "num_query_groups": config["num_key_value_heads"],
        "kv_channels": config.get("head_dim") or config["hidden_size"] // heads,
        "vocab_size": config["vocab_size"],
        "make_vocab_size_divisible_by": 28,
        "max_position_embeddings": config["max_position_embeddings"],
        "swiglu": True,
        "normalization": "RMSNorm",
        "norm_epsilon": config["rms_norm_eps"],
        "position_embedding_type": "rope",
        "rotary_base": config["rope_parameters"]["rope_theta"],
        "untie_embeddings_and_output_weights": not config["tie_word_embeddings"],
        "add_bias_linear": bool(config.get("mlp_bias")),
        "add_qkv_bias": kind.startswith("qwen2"),
        "qk_layernorm": kind.startswith("qwen3"),
        "num_experts": config.get("num_experts") or config.get("num_local_experts"),
        "moe_ffn_hidden_size": config.get("moe_intermediate_size"),
        "moe_router_topk": config.get("num_experts_per_tok"),
        "moe_router_pre_softmax": not config.get("norm_topk_prob", True),
        "moe_shared_expert_intermediate_size": config.get("shared_expert_intermediate_size"),
        "moe_layer_freq": [int(layer not in config.get("mlp_only_layers", ())) for layer in layers],
    }
    return Namespace(**args | (_latent_args(config) if kind == "deepseek_v3" else {}) | changes)


def whole_tensors(hf):
    """Under in-memory names with global numbers, the vocabulary padded with noise."""
    state, groups, whole = models.tensors(hf), models.config_of(hf)["num_key_value_heads"], {}
    for name, tensor in state.items():
        if re.search("[kv]_proj|up_proj|w3", name):
            continue
        if "q_proj" in name:
            parts = [state[name.replace("q_proj", f"{x}_proj")].unflatten(0, (groups, -1)) for x in "qkv"]
            name, tensor = (
                name.replace("self_attn.q_proj", "self_attention.linear_qkv"),
                torch.cat(parts, 1).flatten(0, 1),
            )
        elif re.search("gate_proj|w1", name):
            tensor = torch.cat([tensor, state[name.replace("gate_proj", "up_proj").replace("w1", "w3")]])
            name = re.sub("gate_proj|w1", "linear_fc1", name)
        elif re.search("embed_tokens|lm_head", name):
            tensor = torch.cat([tensor, torch.full((PADDED - len(tensor), tensor.shape[1]), 7, dtype=tensor.dtype)])
        for old, new in RENAMED.items():
            name = re.sub(old, new, name)
        whole[name] = tensor
    return whole


def fused_norms(name):
    for plain, fused in FUSED.items():
        name = name.replace(plain, fused)
    return name


def dist_tensors(hf, stacked=True):
    grouped = {}
    for name, tensor in whole_tensors(hf).items():
        layer, expert = (re.search(rf"{what}\.(\d+)\.", name) for what in ("layers", "experts"))
        key = re.sub(r"experts\.\d+\.", "experts.experts.", fused_norms(name))
        key = re.sub(r"layers\.\d+\.", "layers.", key) if stacked else key
        place = tuple(int(found[1]) for found in (stacked and layer, expert) if found)
        grouped.setdefault(key, {})[place] = tensor
    return {
        key: torch.stack([parts[at] for at in sorted(parts)]).reshape(
            *(n + 1 for n in max(parts)), *parts[max(parts)].shape
        )
        for key, parts in grouped.items()
    }


def save_dist(folder, tensors, args=None):
    dcp.save(tensors, checkpoint_id=folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False), no_dist=True)
    torch.save({"checkpoint_version": 3.0} | ({"args": args} if args else {}), folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    return folder


def load_dist(folder):
    """Its tensors as PyTorch reads them, and the keys of its other items."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries.items() if hasattr(e, "size")}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state, entries.keys() - state.keys()


def _slice(name, tensor, count, number):
    """Of latent attention's down projections one is cut and one repeated, since layer specs do either."""
    if "linear_fc1" in name:
        return torch.cat([half.chunk(count)[number] for half in tensor.chunk(2)])
    if re.search(r"linear_(proj|fc2)\.weight", name):
        return tensor.chunk(count, 1)[number].clone()
    return (
        tensor.chunk(count)[number].clone()
        if re.search("linear_(qkv|q_|kv_up)|word_emb|output_layer", name)
        else tensor
    )


def save_legacy(folder, hf, tp=1, pp=1, ep=1, etp=None, runs=None, rename=lambda name: name, **changes):
    """`runs` has the number of layers of each stage, repeated for each virtual pipeline."""
    sizes = {"tensor_model": tp, "pipeline_model": pp, "expert_model": ep, "expert_tensor": (etp := etp or tp)}
    args = args_of(hf, **{f"{kind}_parallel_size": size for kind, size in sizes.items()}, **changes)
    whole, runs = whole_tensors(hf), runs or [args.num_layers // pp] * pp
    if pp > 1:
        whole.setdefault("output_layer.weight", whole["embedding.word_embeddings.weight"])
    starts = [0, *accumulate(runs)]
    for rank, stage in product(range(max(tp, etp * ep)), range(pp)):
        t, e, saved = rank % tp, rank // etp % ep, {"args": args, "checkpoint_version": 3.0, "iteration": 7}
        for run in range(stage, len(runs), pp):
            held = saved["model" if len(runs) == pp else f"model{run // pp}"] = {}
            for name, tensor in whole.items():
                layer, expert = (re.search(rf"{what}\.(\d+)\.", name) for what in ("layers", "experts"))
                if layer and starts[run] <= int(layer[1]) < starts[run + 1]:
                    name = name.replace(layer[0], f"layers.{int(layer[1]) - starts[run]}.")
                elif layer or run != (0 if "embedding" in name else len(runs) - 1):
                    continue
                if not expert:
                    held[rename(name)] = _slice(name, tensor, tp, t)
                elif (place := divmod(int(expert[1]), args.num_experts // ep))[0] == e:
                    name = name.replace(expert[0], f"experts.local_experts.{place[1]}.")
                    held[rename(name)] = _slice(name, tensor, etp, rank % etp)
        home = folder / "iter_0000007" / (f"mp_rank_{t:02}" + f"_{stage:03}" * (pp > 1) + f"_{e:03}" * (ep > 1))
        home.mkdir(parents=True)
        torch.save(saved, home / "model_optim_rng.pt")
    (folder / TRACKER).write_text("7\n")
    return folder
