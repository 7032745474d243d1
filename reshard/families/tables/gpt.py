"""GPT-2, GPT-J and GPT-NeoX."""

from collections.abc import Collection

from reshard.families.config import with_text
from reshard.families.parts import ROTARY_BUFFERS, decoder_sizes, plain_axes
from reshard.families.schema import Axis, Config, Family, Row, Settings

_H = "transformer.h.{layer}."
_NEOX = "gpt_neox.layers.{layer}."


def gpt2_sizes(settings: Settings) -> dict[str, Axis]:
    hidden, heads = settings.size("n_embd", "hidden_size"), settings.size("n_head", "num_attention_heads")
    return {"heads": Axis("heads", heads, hidden // heads)} | plain_axes(
        layers=settings.size("n_layer", "num_hidden_layers"),
        vocab=settings.size("vocab_size"),
        ffn=settings.size("n_inner", default=4 * hidden),
        positions=settings.size("n_positions", "max_position_embeddings", default=1024),
        hidden=hidden,
    )


def _neox_config(config: Config, names: Collection[str]) -> Config:
    """transformers 4 has its own names for NeoX's RoPE settings."""
    rope = config.get("rope_parameters") or {}
    old = {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}
    return with_text(config, {key: rope[new] for key, new in old.items() if new in rope})


GPT2 = Family(
    "gpt2",
    (
        Row("embed", "transformer.wte", ("vocab", "hidden"), stage="first"),
        Row("positions", "transformer.wpe", ("positions", "hidden"), stage="first"),
        Row("attn_norm", _H + "ln_1", ("hidden",), bias=True),
        *(Row(f"attn.{x}", _H + "attn.c_attn", ("heads", "hidden"), bias=True, transposed=True) for x in "qkv"),
        Row("attn.o", _H + "attn.c_proj", ("hidden", "heads"), bias=True, transposed=True),
        Row("mlp_norm", _H + "ln_2", ("hidden",), bias=True),
        Row("mlp.up", _H + "mlp.c_fc", ("ffn", "hidden"), bias=True, transposed=True),
        Row("mlp.down", _H + "mlp.c_proj", ("hidden", "ffn"), bias=True, transposed=True),
        Row("norm", "transformer.ln_f", ("hidden",), bias=True),
        Row("head", "lm_head", ("vocab", "hidden")),
    ),
    gpt2_sizes,
    defaults={"tie_word_embeddings": True},
    prefix="transformer.",
    buffers=("*.attn.bias", "*.attn.masked_bias"),
)
GPTJ = Family(
    "gptj",
    (
        Row("embed", "transformer.wte", ("vocab", "hidden"), stage="first"),
        # The one norm feeds both the attention and the MLP.
        Row("attn_norm", _H + "ln_1", ("hidden",), bias=True),
        *(Row(f"attn.{x}", _H + f"attn.{x}_proj", ("heads", "hidden")) for x in "qkv"),
        Row("attn.o", _H + "attn.out_proj", ("hidden", "heads")),
        Row("mlp.up", _H + "mlp.fc_in", ("ffn", "hidden"), bias=True),
        Row("mlp.down", _H + "mlp.fc_out", ("hidden", "ffn"), bias=True),
        Row("norm", "transformer.ln_f", ("hidden",), bias=True),
        Row("head", "lm_head", ("vocab", "hidden"), bias=True),
    ),
    gpt2_sizes,
    defaults={
        "rotary_dim": 64,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": False,
    },
    prefix="transformer.",
    buffers=("*.attn.bias", "*.attn.masked_bias", "*.attn.embed_positions"),
)
GPT_NEOX = Family(
    "gpt_neox",
    (
        Row("embed", "gpt_neox.embed_in", ("vocab", "hidden"), stage="first"),
        Row("attn_norm", _NEOX + "input_layernorm", ("hidden",), bias=True),
        *(
            Row(
                f"attn.{x}",
                _NEOX + "attention.query_key_value",
                ("heads", "hidden"),
                "attention_bias",
                interleaved=True,
            )
            for x in "qkv"
        ),
        Row("attn.o", _NEOX + "attention.dense", ("hidden", "heads"), bias="attention_bias"),
        Row("mlp_norm", _NEOX + "post_attention_layernorm", ("hidden",), bias=True),
        Row("mlp.up", _NEOX + "mlp.dense_h_to_4h", ("ffn", "hidden"), bias=True),
        Row("mlp.down", _NEOX + "mlp.dense_4h_to_h", ("hidden", "ffn"), bias=True),
        Row("norm", "gpt_neox.final_layer_norm", ("hidden",), bias=True),
        Row("head", "embed_out", ("vocab", "hidden")),
    ),
    decoder_sizes,
    defaults={"attention_bias": True},
    prefix="gpt_neox.",
    buffers=("*.attention.bias", "*.attention.masked_bias", *ROTARY_BUFFERS),
    other_names={"head": "lm_head"},
    adapt=_neox_config,
)

FAMILIES = (GPT2, GPTJ, GPT_NEOX)
