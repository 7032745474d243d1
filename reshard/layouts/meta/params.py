"""Meta's params.json, to and from a Hugging Face config."""

import math

from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.schema import Config
from reshard.layouts.trainers.fields import Fields, check_agreement, llama3_scaling, rope_theta
from reshard.units import ceil_div

_NOT_COVERED = {
    "moe_args": "a mixture of experts",
    "moe": "a mixture of experts",
    "vision_args": "a vision tower",
    "quantization_args": "quantised weights",
    "lora_args": "LoRA weights",
    "use_qk_norm": "query and key norms",
    "sliding_window": "a sliding window",
}
# Meta's code always scales by 8, though the Hugging Face configs of Llama 3.2 say 32 for the same weights.
_SCALE_FACTOR = 8.0
_SCALED_LENGTH = 131072


def refuse_variants(params: Fields) -> None:
    for key, variant in _NOT_COVERED.items():
        if params.get(key):
            raise InputError(f"{params.origin} describes {variant} ({key}), which the meta layout does not cover")
    if params.number("vision_chunk_size", default=-1) > 0:
        raise InputError(f"{params.origin} describes a vision model, which the meta layout does not cover")


def _ffn_width(dim: int, multiplier: float, multiple: int) -> int:
    return ceil_div(int(multiplier * int(8 * dim / 3)), multiple) * multiple


def to_config(params: Fields, stored_vocab: int | None) -> Config:
    """Llama 1 and 2 give the vocabulary as -1, and leave it to the stored head."""
    dim, heads = params.size("dim"), params.size("n_heads")
    multiplier = params.number("ffn_dim_multiplier", default=1)
    if not 0 < multiplier < 1e6:
        raise InputError(f"{params.origin} gives ffn_dim_multiplier as {multiplier}")
    vocab = stored_vocab if params.get("vocab_size", -1) == -1 else None
    scaled = bool(params.get("use_scaled_rope"))
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab or params.size("vocab_size"),
        "hidden_size": dim,
        "intermediate_size": _ffn_width(dim, multiplier, params.size("multiple_of", default=256)),
        "num_hidden_layers": params.size("n_layers"),
        "num_attention_heads": heads,
        "num_key_value_heads": params.size("n_kv_heads", default=heads),
        "head_dim": dim // heads,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "max_position_embeddings": params.size("max_seq_len", default=_SCALED_LENGTH if scaled else 2048),
        "rms_norm_eps": params.number("norm_eps", default=1e-5),
        "rope_theta": params.number("rope_theta", default=10000),
        "rope_scaling": llama3_scaling(_SCALE_FACTOR) if scaled else None,
        "tie_word_embeddings": False,
    }


def caveat(config: Config) -> str:
    """What a config made of params.json had to assume."""
    scaling = f", and RoPE is scaled by {_SCALE_FACTOR:g}, as in Meta's code" if config["rope_scaling"] else ""
    return (
        f"the config is made from params.json: it has no token ids, its context is {config['max_position_embeddings']}"
        f"{scaling}; --config gives a Hugging Face config instead"
    )


def check_against(model: Model, params: Fields) -> None:
    heads = params.size("n_heads")
    counts = {"heads": heads, "kv_heads": params.size("n_kv_heads", default=heads)}
    values = {"rms_norm_eps": params.get("norm_eps"), "rope_theta": params.get("rope_theta")}
    values["rope_scaling"] = "llama3" if params.get("use_scaled_rope") else "none"
    check_agreement(model, params.origin, counts, values)


def _ffn_params(dim: int, width: int) -> Config:
    """Meta records no width, only a rule for it. This is the plainest rule that gives ours."""
    multiple = math.gcd(width, 1024)
    if _ffn_width(dim, 1, multiple) == width:
        return {"multiple_of": multiple}
    middle = (width - multiple / 2 + 1) / int(8 * dim / 3)
    multipliers = (round(middle, digits) for digits in range(1, 17))
    return {
        "multiple_of": multiple,
        "ffn_dim_multiplier": next(m for m in multipliers if _ffn_width(dim, m, multiple) == width),
    }


def from_model(model: Model) -> Config:
    """Refuses a model that Meta's code would run as another."""
    sizes, settings, scaling = model.sizes, model.settings, model.rope_scaling
    dim, heads = sizes["hidden"].size, sizes["heads"]
    if heads.size != dim:
        raise InputError(
            f"Meta's model has heads of hidden_size / heads, and not {heads.count} of {heads.unit} in {dim}"
        )
    for key, usual in {"hidden_act": "silu", "sliding_window": None, "partial_rotary_factor": 1}.items():
        if settings.get(key, usual) != usual:
            raise InputError(f"params.json cannot say that {key} is {settings.get(key)!r}")
    if scaling and scaling not in (llama3_scaling(_SCALE_FACTOR), llama3_scaling(32)):
        raise InputError(f"params.json has only Llama 3's RoPE scaling, and cannot say {scaling}")
    if scaling and scaling["factor"] != _SCALE_FACTOR:
        model.findings.note(
            f"Meta's code scales RoPE by {_SCALE_FACTOR:g}, where the config says {scaling['factor']:g}"
        )
    return {
        "dim": dim,
        "n_layers": sizes["layers"].count,
        "n_heads": heads.count,
        "n_kv_heads": sizes["kv_heads"].count,
        "vocab_size": sizes["vocab"].size,
        **_ffn_params(dim, sizes["ffn"].size),
        "norm_eps": settings.get("rms_norm_eps"),
        "rope_theta": rope_theta(model),
        **({"use_scaled_rope": True} if scaling else {}),
    }
