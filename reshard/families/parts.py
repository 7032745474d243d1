"""The rows and sizes that Llama-like families are put together from."""

from reshard.errors import InputError
from reshard.families.schema import Axis, Condition, Row, Settings

LAYER = "model.layers.{layer}."
ROTARY_BUFFERS = ("*.rotary_emb.inv_freq", "*.rotary_emb.cos_cached", "*.rotary_emb.sin_cached")

ENDS = (
    Row("embed", "model.embed_tokens", ("vocab", "hidden"), stage="first"),
    Row("norm", "model.norm", ("hidden",)),
    Row("head", "lm_head", ("vocab", "hidden")),
)
NORMS = (
    Row("attn_norm", LAYER + "input_layernorm", ("hidden",)),
    Row("mlp_norm", LAYER + "post_attention_layernorm", ("hidden",)),
)
QK_NORMS = (
    Row("attn.q_norm", LAYER + "self_attn.q_norm", ("head_dim",)),
    Row("attn.k_norm", LAYER + "self_attn.k_norm", ("head_dim",)),
)


def attention(qkv_bias: Condition = False, out_bias: Condition = False, fused: str = "") -> tuple[Row, ...]:
    return (
        *(
            Row(f"attn.{x}", LAYER + f"self_attn.{fused or x + '_proj'}", (heads, "hidden"), qkv_bias, fp8=True)
            for x, heads in (("q", "heads"), ("k", "kv_heads"), ("v", "kv_heads"))
        ),
        Row("attn.o", LAYER + "self_attn.o_proj", ("hidden", "heads"), out_bias, fp8=True),
    )


def gated_mlp(
    role: str = "mlp",
    module: str = "mlp",
    width: str = "ffn",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    bias: Condition = False,
    when: Condition = True,
) -> tuple[Row, ...]:
    """The rows `<role>.gate`, `<role>.up` and `<role>.down`."""
    axes = ((width, "hidden"), (width, "hidden"), ("hidden", width))
    return tuple(
        Row(f"{role}.{part}", f"{LAYER}{module}.{name}", part_axes, bias, when, fp8=True)
        for part, name, part_axes in zip(("gate", "up", "down"), names, axes)
    )


def plain_axes(**counts: int) -> dict[str, Axis]:
    return {name: Axis(name, count) for name, count in counts.items()}


def decoder_sizes(settings: Settings) -> dict[str, Axis]:
    hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", default=heads)
    head_dim = settings.size("head_dim", default=hidden // heads)
    if heads % kv_heads:
        raise InputError(f"the config's {kv_heads} KV heads do not divide its {heads} attention heads")
    return {"heads": Axis("heads", heads, head_dim), "kv_heads": Axis("kv_heads", kv_heads, head_dim)} | plain_axes(
        layers=settings.size("num_hidden_layers"),
        vocab=settings.size("vocab_size"),
        ffn=settings.size("intermediate_size"),
        hidden=hidden,
        head_dim=head_dim,
    )


def expert_sizes(settings: Settings) -> dict[str, Axis]:
    return plain_axes(
        experts=settings.size("num_local_experts", "num_experts", "n_routed_experts"),
        expert_ffn=settings.size("moe_intermediate_size", "intermediate_size"),
    )
