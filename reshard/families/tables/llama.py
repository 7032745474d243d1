"""Llama, and the dense decoders that differ from it in a few rows."""

from collections.abc import Collection

from reshard.families.config import text_config, with_text
from reshard.families.parts import ENDS, LAYER, NORMS, QK_NORMS, ROTARY_BUFFERS, attention, decoder_sizes, gated_mlp
from reshard.families.schema import Config, Family, Row

_BIASED = attention("attention_bias", "attention_bias")
_GEMMA_NORMS = (
    Row("attn_norm", LAYER + "input_layernorm", ("hidden",)),
    Row("attn_out_norm", LAYER + "post_attention_layernorm", ("hidden",)),
    Row("mlp_norm", LAYER + "pre_feedforward_layernorm", ("hidden",)),
    Row("mlp_out_norm", LAYER + "post_feedforward_layernorm", ("hidden",)),
)
_LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_MISTRAL_DEFAULTS = _LLAMA_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_GEMMA_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}


def _phi3_config(config: Config, names: Collection[str]) -> Config:
    """transformers 4 takes Phi-3's long RoPE only as exactly these three keys."""
    text = text_config(config)
    if not (text.get("rope_parameters") and (scaling := text.get("rope_scaling")) and "long_factor" in scaling):
        return config
    original = {key: scaling[key] for key in ["original_max_position_embeddings"] if key in scaling}
    factors = {key: scaling[key] for key in ("short_factor", "long_factor")}
    if {"factor", "attention_factor"} & set(scaling):
        return config
    return with_text(config, {"rope_scaling": {"type": "longrope", **factors}, **original})


def _family(name: str, *rows: Row, **details: object) -> Family:
    return Family(name, (*ENDS, *rows), decoder_sizes, buffers=ROTARY_BUFFERS, **details)  # type: ignore[arg-type]


LLAMA = _family("llama", *NORMS, *_BIASED, *gated_mlp(bias="mlp_bias"), defaults=_LLAMA_DEFAULTS)
MISTRAL = _family("mistral", *NORMS, *attention(), *gated_mlp(), defaults=_MISTRAL_DEFAULTS)
QWEN2 = _family("qwen2", *NORMS, *attention(qkv_bias=True), *gated_mlp(), defaults=_QWEN_DEFAULTS)
QWEN3 = _family("qwen3", *NORMS, *QK_NORMS, *_BIASED, *gated_mlp(), defaults=_QWEN_DEFAULTS | {"head_dim": 128})

FAMILIES = (
    LLAMA,
    MISTRAL,
    QWEN2,
    QWEN3,
    _family("gemma2", *_GEMMA_NORMS, *_BIASED, *gated_mlp(), defaults=_GEMMA_DEFAULTS | {"sliding_window_pattern": 2}),
    _family(
        "gemma3_text",
        *_GEMMA_NORMS,
        *QK_NORMS,
        *_BIASED,
        *gated_mlp(),
        defaults=_GEMMA_DEFAULTS | {"vocab_size": 262208, "sliding_window_pattern": 6},
    ),
    _family(
        "phi3",
        *NORMS,
        *attention(fused="qkv_proj"),
        *gated_mlp(names=("gate_up_proj", "gate_up_proj", "down_proj")),
        adapt=_phi3_config,
    ),
)
