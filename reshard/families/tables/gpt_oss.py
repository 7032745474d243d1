"""gpt-oss in BF16. A layer's experts are stacked, and gate and up alternate channel by channel."""

from reshard.families.parts import ENDS, LAYER, NORMS, attention, decoder_sizes, expert_sizes
from reshard.families.schema import Axis, Family, Row, Settings

_EXPERTS = LAYER + "mlp.experts."


def _sizes(settings: Settings) -> dict[str, Axis]:
    sizes = decoder_sizes(settings) | expert_sizes(settings)
    return sizes | {
        "sinks": Axis("heads", sizes["heads"].count),
        "stacked": Axis("stacked_experts", sizes["experts"].count),
        "gate_up": Axis("expert_ffn", sizes["expert_ffn"].count, 2),
    }


GPT_OSS = Family(
    "gpt_oss",
    (
        *ENDS,
        *NORMS,
        *attention("attention_bias", "attention_bias"),
        Row("attn.sinks", LAYER + "self_attn.sinks", ("sinks",), bare=True),
        Row("router", LAYER + "mlp.router", ("experts", "hidden"), bias=True),
        Row("experts.gate_up", _EXPERTS + "gate_up_proj", ("stacked", "gate_up", "hidden"), bare=True, transposed=True),
        Row("experts.gate_up_bias", _EXPERTS + "gate_up_proj_bias", ("stacked", "gate_up"), bare=True),
        Row("experts.down", _EXPERTS + "down_proj", ("stacked", "hidden", "expert_ffn"), bare=True, transposed=True),
        Row("experts.down_bias", _EXPERTS + "down_proj_bias", ("stacked", "hidden"), bare=True),
    ),
    _sizes,
    defaults={"attention_bias": True, "head_dim": 64, "num_key_value_heads": 8},
)

FAMILIES = (GPT_OSS,)
