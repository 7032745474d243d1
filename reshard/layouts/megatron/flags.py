"""The Megatron-LM flags that build a model."""

import shlex
from typing import Any

from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.tables.deepseek import is_latent
from reshard.layouts.trainers.fields import llama3_scaling, rope_theta

Flags = dict[str, Any]


def _roles(model: Model, param: str = "weight") -> set[str]:
    return {slot.role for slot in model.tensors if slot.param == param}


def sparse_layers(model: Model) -> list[int]:
    """1 for each layer with experts and 0 for the others, as `--moe-layer-freq` takes them."""
    sparse = {slot.layer for slot in model.tensors if slot.role == "router"}
    return [int(layer in sparse) for layer in range(model.sizes["layers"].count)]


def _biases(model: Model) -> Flags:
    """Megatron would load a model without its other biases, and say nothing."""
    biased, qkv = _roles(model, "bias"), {"attn.q", "attn.k", "attn.v"}
    if biased not in (set(), qkv, qkv | {"attn.o", "mlp.gate", "mlp.up", "mlp.down"}) or (biased and is_latent(model)):
        raise InputError(
            f"Megatron has biases on Q, K and V, on every linear layer or on none; this model has them on "
            f"{', '.join(sorted(biased))}"
        )
    return {"add-qkv-bias": biased == qkv, "disable-bias-linear": "attn.o" not in biased}


def _scaling(model: Model) -> Flags:
    scaling = model.rope_scaling
    kind, factor = scaling.get("rope_type"), scaling.get("factor", 1)
    if is_latent(model) and kind in (None, "yarn"):
        flags = {"rope-type": kind or "rope", "rotary-scaling-factor": factor}
        flags |= {"mscale": scaling.get("mscale"), "mscale-all-dim": scaling.get("mscale_all_dim")}
        fixed = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
        if all(scaling.get(key, value) == value for key, value in fixed.items()):
            return flags
    elif scaling == llama3_scaling(factor):
        return {"use-rope-scaling": True, "rope-scaling-factor": factor}
    elif kind == "linear":
        return {"rotary-seq-len-interpolation-factor": str(factor).removesuffix(".0")}
    if scaling:
        model.findings.note(f"the flags shown leave out the config's RoPE scaling, {scaling}")
    return {}


def _attention(model: Model) -> Flags:
    sizes, settings = model.sizes, model.settings
    if is_latent(model):
        if not sizes["q_lora"].size:
            model.findings.note("Megatron-Core 0.19 expects a query norm that this model lacks; 0.16 does not")
        return {
            "multi-latent-attention": True,
            "qk-layernorm": True,
            "q-lora-rank": sizes["q_lora"].size or None,
            "kv-lora-rank": sizes["kv_lora"].size,
            "qk-head-dim": settings.get("qk_nope_head_dim"),
            "qk-pos-emb-head-dim": settings.get("qk_rope_head_dim"),
            "v-head-dim": settings.get("v_head_dim"),
        }
    return {
        "group-query-attention": True,
        "num-query-groups": sizes["kv_heads"].count,
        "kv-channels": sizes["heads"].unit,
        "qk-layernorm": "attn.q_norm" in _roles(model),
    }


def _experts(model: Model) -> Flags:
    sizes, settings, roles, pattern = model.sizes, model.settings, _roles(model), sparse_layers(model)
    if not any(pattern):
        return {}
    assert model.family
    grouped = settings.size("n_group", default=1) > 1 and settings.get("topk_method") != "greedy"
    sigmoid = settings.get("scoring_func") == "sigmoid"
    if grouped and not (sigmoid and settings.get("num_experts_per_tok") == 2 * settings.get("topk_group", 1)):
        model.findings.note("Megatron ranks groups of experts by another rule than this model, and may route otherwise")
    return {
        "num-experts": sizes["experts"].count,
        "moe-ffn-hidden-size": sizes["expert_ffn"].size,
        "moe-layer-freq": not all(pattern) and str(pattern).replace(" ", ""),
        "moe-router-topk": settings.get("num_experts_per_tok"),
        "moe-router-pre-softmax": not settings.get("norm_topk_prob", model.family.name == "mixtral"),
        "moe-router-score-function": sigmoid and "sigmoid",
        "moe-router-enable-expert-bias": "router_bias" in roles,
        "moe-router-num-groups": grouped and settings.get("n_group"),
        "moe-router-group-topk": grouped and settings.get("topk_group"),
        "moe-router-topk-scaling-factor": settings.get("routed_scaling_factor"),
        "moe-shared-expert-intermediate-size": "shared.up" in roles and sizes["shared_ffn"].size,
        "moe-shared-expert-gate": "shared_gate" in roles,
    }


def model_flags(model: Model) -> str:
    """Refuses a model that Megatron cannot build, and notes what of its config the flags do not say."""
    sizes, settings = model.sizes, model.settings
    if settings.get("hidden_act", "silu") != "silu":
        model.findings.note(f"the flags shown say SwiGLU, but the config's hidden_act is {settings.get('hidden_act')}")
    if settings.get("sliding_window") and settings.get("use_sliding_window", True):
        model.findings.note(f"the flags shown leave out the sliding window of {settings.get('sliding_window')}")
    flags = {
        "num-layers": sizes["layers"].count,
        "hidden-size": sizes["hidden"].size,
        "ffn-hidden-size": sizes["ffn"].size,
        "num-attention-heads": sizes["heads"].count,
        **_attention(model),
        "swiglu": True,
        **_biases(model),
        "normalization": "RMSNorm",
        "norm-epsilon": settings.get("rms_norm_eps"),
        "position-embedding-type": "rope",
        "max-position-embeddings": settings.get("max_position_embeddings"),
        "rotary-base": int(rope_theta(model)),
        "rotary-percent": settings.get("partial_rotary_factor", 1) != 1 and settings.get("partial_rotary_factor"),
        **_scaling(model),
        "untie-embeddings-and-output-weights": not model.tied,
        **_experts(model),
    }
    return " ".join(
        f"--{flag}" if value is True else f"--{flag} {shlex.quote(str(value))}"
        for flag, value in flags.items()
        if value is not None and value is not False
    )
