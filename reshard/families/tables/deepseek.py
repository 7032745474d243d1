"""DeepSeek-V2, V3 (also R1 and Kimi-K2) and V3.2: latent attention, and routed experts beside shared ones."""

from collections.abc import Collection

from reshard.families.config import text_config, with_text
from reshard.families.model import Model
from reshard.families.mtp import MTP_KEYS, is_mtp
from reshard.families.parts import ENDS, LAYER, NORMS, ROTARY_BUFFERS, gated_mlp, plain_axes
from reshard.families.schema import Axis, Condition, Config, Family, Row, Settings

_ATTN = LAYER + "self_attn."


def _sizes(settings: Settings) -> dict[str, Axis]:
    heads, hidden = settings.size("num_attention_heads"), settings.size("hidden_size")
    nope, rope, value = map(settings.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    kv_lora, expert_ffn = settings.size("kv_lora_rank"), settings.size("moe_intermediate_size")
    mtp_depth = settings.size(*MTP_KEYS, default=0, least=0)
    return {
        "heads": Axis("heads", heads, nope + rope),
        "kv_b_heads": Axis("heads", heads, nope + value),
        "v_heads": Axis("heads", heads, value),
        "shared_ffn": Axis("ffn", settings.size("n_shared_experts", default=0, least=0) * expert_ffn),
    } | plain_axes(
        layers=settings.size("num_hidden_layers") + mtp_depth,
        mtp_depth=mtp_depth,
        vocab=settings.size("vocab_size"),
        hidden=hidden,
        two_hidden=2 * hidden,
        ffn=settings.size("intermediate_size"),
        experts=settings.size("n_routed_experts"),
        expert_ffn=expert_ffn,
        q_lora=settings.size("q_lora_rank", default=0, least=0),
        kv_lora=kv_lora,
        kv_lora_and_rope=kv_lora + rope,
    )


def _v32_sizes(settings: Settings) -> dict[str, Axis]:
    heads, width = settings.size("index_n_heads"), settings.size("index_head_dim")
    return _sizes(settings) | plain_axes(index_heads=heads, index_head_dim=width, index_queries=heads * width)


def is_latent(model: Model) -> bool:
    """Whether the attention is DeepSeek's."""
    return "kv_lora" in model.sizes


def is_sparse(settings: Settings, layer: int) -> bool:
    """Whether a layer has experts."""
    if isinstance(kinds := settings.get("mlp_layer_types"), list) and layer < len(kinds):
        return bool(kinds[layer] == "sparse")
    first = settings.size("first_k_dense_replace", default=0, least=0)
    return layer >= first and layer % settings.size("moe_layer_freq", default=1) == 0


def is_dense(settings: Settings, layer: int) -> bool:
    return not is_sparse(settings, layer)


def has_shared(settings: Settings, layer: int) -> bool:
    return is_sparse(settings, layer) and bool(settings.get("n_shared_experts"))


def _balanced_by_bias(settings: Settings, layer: int) -> bool:
    return is_sparse(settings, layer) and settings.get("topk_method") == "noaux_tc"


def _full_rank_q(settings: Settings, layer: int) -> bool:
    return not settings.get("q_lora_rank")


def _agreeing_on_mtp(config: Config, names: Collection[str]) -> Config:
    """Most tools leave the multi-token-prediction layers out and still count them in the config."""
    text = text_config(config)
    first = LAYER.format(layer=text.get("num_hidden_layers", _V3_DEFAULTS["num_hidden_layers"]))
    if any(name.startswith(first) for name in names):
        return config
    return with_text(config, {key: 0 for key in MTP_KEYS if text.get(key)})


def _rows(router_bias: Condition) -> tuple[Row, ...]:
    return (
        *ENDS,
        *NORMS,
        Row("attn.q", _ATTN + "q_proj", ("heads", "hidden"), when=_full_rank_q, fp8=True),
        Row("attn.q_a", _ATTN + "q_a_proj", ("q_lora", "hidden"), "attention_bias", "q_lora_rank", fp8=True),
        Row("attn.q_a_norm", _ATTN + "q_a_layernorm", ("q_lora",), when="q_lora_rank"),
        Row("attn.q_b", _ATTN + "q_b_proj", ("heads", "q_lora"), when="q_lora_rank", fp8=True),
        Row("attn.kv_a", _ATTN + "kv_a_proj_with_mqa", ("kv_lora_and_rope", "hidden"), "attention_bias", fp8=True),
        Row("attn.kv_a_norm", _ATTN + "kv_a_layernorm", ("kv_lora",)),
        Row("attn.kv_b", _ATTN + "kv_b_proj", ("kv_b_heads", "kv_lora"), fp8=True),
        Row("attn.o", _ATTN + "o_proj", ("hidden", "v_heads"), "attention_bias", fp8=True),
        *gated_mlp(when=is_dense, bias="mlp_bias"),
        Row("router", LAYER + "mlp.gate", ("experts", "hidden"), when=is_sparse),
        Row(
            "router_bias",
            LAYER + "mlp.gate.e_score_correction_bias",
            ("experts",),
            when=router_bias,
            bare=True,
            keep_f32=True,
        ),
        *gated_mlp("expert", "mlp.experts.{expert}", "expert_ffn", when=is_sparse),
        *gated_mlp("shared", "mlp.shared_experts", "shared_ffn", bias="mlp_bias", when=has_shared),
    )


# A multi-token-prediction layer is a whole layer with these besides. It stores the embedding and the head again.
_MTP = (
    Row("mtp.embed", LAYER + "embed_tokens", ("vocab", "hidden"), when=is_mtp),
    Row("mtp.embed_norm", LAYER + "enorm", ("hidden",), when=is_mtp),
    Row("mtp.hidden_norm", LAYER + "hnorm", ("hidden",), when=is_mtp),
    Row("mtp.proj", LAYER + "eh_proj", ("hidden", "two_hidden"), when=is_mtp),
    Row("mtp.norm", LAYER + "shared_head.norm", ("hidden",), when=is_mtp),
    Row("mtp.head", LAYER + "shared_head.head", ("vocab", "hidden"), when=is_mtp),
)
# Every rank holds the whole indexer, so none of its axes has a name that layouts cut.
_INDEXER = (
    Row("indexer.q_b", _ATTN + "indexer.wq_b", ("index_queries", "q_lora"), fp8=True),
    Row("indexer.k", _ATTN + "indexer.wk", ("index_head_dim", "hidden"), fp8=True),
    Row("indexer.k_norm", _ATTN + "indexer.k_norm", ("index_head_dim",), bias=True, keep_f32=True),
    Row("indexer.weights", _ATTN + "indexer.weights_proj", ("index_heads", "hidden")),
)

_V2_DEFAULTS = {
    "vocab_size": 102400,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "moe_intermediate_size": 1407,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "first_k_dense_replace": 0,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "routed_scaling_factor": 1.0,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_V3_DEFAULTS = _V2_DEFAULTS | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
}

DEEPSEEK_V2 = Family(
    "deepseek_v2",
    (*_rows(_balanced_by_bias), *_MTP),
    _sizes,
    defaults=_V2_DEFAULTS,
    buffers=ROTARY_BUFFERS,
    adapt=_agreeing_on_mtp,
)
DEEPSEEK_V3 = Family(
    "deepseek_v3",
    (*_rows(is_sparse), *_MTP),
    _sizes,
    model_types=("kimi_k2",),
    defaults=_V3_DEFAULTS,
    buffers=ROTARY_BUFFERS,
    adapt=_agreeing_on_mtp,
)
DEEPSEEK_V32 = Family(
    "deepseek_v32",
    (*_rows(is_sparse), *_INDEXER, *_MTP),
    _v32_sizes,
    defaults=_V3_DEFAULTS | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048, "scale_fmt": "ue8m0"},
    buffers=ROTARY_BUFFERS,
    adapt=_agreeing_on_mtp,
)

FAMILIES = (DEEPSEEK_V2, DEEPSEEK_V3, DEEPSEEK_V32)
