"""Mixtures of experts with Llama's attention."""

from collections.abc import Collection

from reshard.families.config import text_config, with_text
from reshard.families.parts import (
    ENDS,
    LAYER,
    NORMS,
    QK_NORMS,
    ROTARY_BUFFERS,
    attention,
    decoder_sizes,
    expert_sizes,
    gated_mlp,
)
from reshard.families.schema import Axis, Config, Family, Row, Settings
from reshard.families.tables import deepseek


def _sizes(settings: Settings) -> dict[str, Axis]:
    return decoder_sizes(settings) | expert_sizes(settings)


def _qwen2_sizes(settings: Settings) -> dict[str, Axis]:
    shared = Axis("ffn", settings.size("shared_expert_intermediate_size", least=0))
    return _sizes(settings) | {"shared_ffn": shared, "one": Axis("one", 1)}


def _sparse(settings: Settings, layer: int) -> bool:
    step = settings.size("decoder_sparse_step", default=1)
    return layer not in settings.get("mlp_only_layers", ()) and (layer + 1) % step == 0


def _dense(settings: Settings, layer: int) -> bool:
    return not _sparse(settings, layer)


def _qwen_config(config: Config, names: Collection[str]) -> Config:
    """transformers 4 reads the count only as `num_experts`, and otherwise assumes 128."""
    count = text_config(config).get("num_local_experts")
    return with_text(config, {"num_experts": count}) if count else config


_QWEN_MLPS = (
    *gated_mlp(when=_dense),
    Row("router", LAYER + "mlp.gate", ("experts", "hidden"), when=_sparse),
    *gated_mlp("expert", "mlp.experts.{expert}", "expert_ffn", when=_sparse),
)

MIXTRAL = Family(
    "mixtral",
    (
        *ENDS,
        *NORMS,
        *attention(),
        Row("router", LAYER + "block_sparse_moe.gate", ("experts", "hidden")),
        *gated_mlp("expert", "block_sparse_moe.experts.{expert}", "expert_ffn", ("w1", "w3", "w2")),
    ),
    _sizes,
    defaults={"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
    buffers=ROTARY_BUFFERS,
    other_names={
        "router": LAYER + "mlp.gate",
        "expert.gate": LAYER + "mlp.experts.{expert}.w1",
        "expert.up": LAYER + "mlp.experts.{expert}.w3",
        "expert.down": LAYER + "mlp.experts.{expert}.w2",
    },
)
QWEN2_MOE = Family(
    "qwen2_moe",
    (
        *ENDS,
        *NORMS,
        *attention(qkv_bias="qkv_bias"),
        *_QWEN_MLPS,
        *gated_mlp("shared", "mlp.shared_expert", "shared_ffn", when=_sparse),
        Row("shared_gate", LAYER + "mlp.shared_expert_gate", ("one", "hidden"), when=_sparse),
    ),
    _qwen2_sizes,
    defaults={"qkv_bias": True, "num_key_value_heads": 16},
    buffers=ROTARY_BUFFERS,
    adapt=_qwen_config,
)
QWEN3_MOE = Family(
    "qwen3_moe",
    (*ENDS, *NORMS, *QK_NORMS, *attention("attention_bias", "attention_bias"), *_QWEN_MLPS),
    _sizes,
    defaults={"num_key_value_heads": 4},
    buffers=ROTARY_BUFFERS,
    adapt=_qwen_config,
)


def _deepseek_sizes(settings: Settings) -> dict[str, Axis]:
    sizes = _sizes(settings)
    shared = settings.size("n_shared_experts", default=0, least=0)
    return sizes | {"shared_ffn": Axis("ffn", shared * sizes["expert_ffn"].count)}


# The first DeepSeekMoE, which has none of the later models' latent attention.
DEEPSEEK_MOE = Family(
    "deepseek_moe",
    (
        *ENDS,
        *NORMS,
        *attention("attention_bias", "attention_bias"),
        *gated_mlp(when=deepseek.is_dense),
        Row("router", LAYER + "mlp.gate", ("experts", "hidden"), when=deepseek.is_sparse),
        *gated_mlp("expert", "mlp.experts.{expert}", "expert_ffn", when=deepseek.is_sparse),
        *gated_mlp("shared", "mlp.shared_experts", "shared_ffn", when=deepseek.has_shared),
    ),
    _deepseek_sizes,
    model_types=("deepseek",),
    buffers=ROTARY_BUFFERS,
)

FAMILIES = (MIXTRAL, QWEN2_MOE, QWEN3_MOE, DEEPSEEK_MOE)
