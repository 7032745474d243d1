"""T5 and BART, which have an encoder and a decoder."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from reshard.errors import InputError
from reshard.families.parts import plain_axes
from reshard.families.schema import Axis, Condition, Config, Family, Row, Settings

ENCODER, DECODER = STACKS = ("encoder", "decoder")
# BART's position tables begin with rows that no position uses.
BART_UNUSED_POSITIONS = 2


def t5_is_gated(settings: Settings) -> bool:
    return bool(settings.get("is_gated_act", str(settings.get("feed_forward_proj")).startswith("gated-")))


def t5_activation(settings: Settings) -> str:
    kind = str(settings.get("feed_forward_proj", "relu"))
    return str(settings.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.rpartition("-")[2]))


def t5_rescales(settings: Settings) -> bool:
    """Whether the decoder's output is multiplied by d_model ** -0.5 before the head.

    transformers 4 reads that from `tie_word_embeddings`. Version 5 saves that as true for every T5, beside a new key.
    """
    return bool(settings.get("scale_decoder_outputs", settings.get("tie_word_embeddings", True)))


def _t5_config(config: Config, names: Collection[str]) -> Config:
    """The rescaling is spelt out, so that it stays when the head is untied."""
    return {"scale_decoder_outputs": True, **config} if t5_rescales(Settings(config, {})) else config


def _t5_sizes(settings: Settings) -> dict[str, Axis]:
    heads, layers = settings.size("num_heads"), settings.size("num_layers")
    return {"heads": Axis("heads", heads, settings.size("d_kv")), "per_head": Axis("heads", heads)} | plain_axes(
        encoder_layers=layers,
        decoder_layers=settings.size("num_decoder_layers", default=layers),
        vocab=settings.size("vocab_size"),
        hidden=settings.size("d_model"),
        ffn=settings.size("d_ff"),
        buckets=settings.size("relative_attention_num_buckets"),
    )


def _t5_stack(stack: str) -> Iterator[Row]:
    def exists(settings: Settings, layer: int) -> bool:
        return stack == ENCODER or settings.get("architectures") != ["T5EncoderModel"]

    def gated(wanted: bool) -> Condition:
        return lambda settings, layer: exists(settings, layer) and t5_is_gated(settings) == wanted

    def row(role: str, name: str, *axes: str, when: Condition = exists) -> Row:
        return Row(role, f"{stack}.{name}", axes, when=when, stack=stack)

    attentions = [("attn", "SelfAttention"), ("cross", "EncDecAttention")][: 1 + (stack == DECODER)]
    for number, (role, module) in enumerate(attentions):
        block = f"block.{{layer}}.layer.{number}"
        yield row(f"{role}_norm", f"{block}.layer_norm", "hidden")
        yield from (row(f"{role}.{x}", f"{block}.{module}.{x}", "heads", "hidden") for x in "qkv")
        yield row(f"{role}.o", f"{block}.{module}.o", "hidden", "heads")
    block = f"block.{{layer}}.layer.{len(attentions)}"
    yield row("mlp_norm", f"{block}.layer_norm", "hidden")
    yield row("mlp.in", f"{block}.DenseReluDense.wi", "ffn", "hidden", when=gated(False))
    yield row("mlp.gate", f"{block}.DenseReluDense.wi_0", "ffn", "hidden", when=gated(True))
    yield row("mlp.up", f"{block}.DenseReluDense.wi_1", "ffn", "hidden", when=gated(True))
    yield row("mlp.down", f"{block}.DenseReluDense.wo", "hidden", "ffn")
    yield row("norm", "final_layer_norm", "hidden")
    # Block 0 holds the table, and every block uses it.
    table = row("relative_bias", "block.0.layer.0.SelfAttention.relative_attention_bias", "buckets", "per_head")
    yield replace(table, stage="first")


def _bart_sizes(settings: Settings) -> dict[str, Axis]:
    hidden = settings.size("d_model")
    positions = settings.size("max_position_embeddings") + BART_UNUSED_POSITIONS
    sizes = plain_axes(vocab=settings.size("vocab_size"), hidden=hidden, positions=positions, one=1)
    for stack in STACKS:
        if hidden % (heads := settings.size(f"{stack}_attention_heads")):
            raise InputError(f"the config's {heads} {stack} heads do not divide its d_model of {hidden}")
        sizes[f"{stack}_heads"] = Axis("heads", heads, hidden // heads)
        sizes[f"{stack}_ffn"] = Axis("ffn", settings.size(f"{stack}_ffn_dim"))
        sizes[f"{stack}_layers"] = Axis("layers", settings.size(f"{stack}_layers"))
    return sizes


def _bart_stack(stack: str) -> Iterator[Row]:
    def row(role: str, name: str, *axes: str) -> Row:
        return Row(role, f"model.{stack}.layers.{{layer}}.{name}", axes, bias=True, stack=stack)

    heads, ffn = f"{stack}_heads", f"{stack}_ffn"
    yield Row("positions", f"model.{stack}.embed_positions", ("positions", "hidden"), stage="first", stack=stack)
    yield Row("embed_norm", f"model.{stack}.layernorm_embedding", ("hidden",), True, stage="first", stack=stack)
    for role, module in [("attn", "self_attn"), ("cross", "encoder_attn")][: 1 + (stack == DECODER)]:
        yield from (row(f"{role}.{x}", f"{module}.{x}_proj", heads, "hidden") for x in "qkv")
        yield row(f"{role}.o", f"{module}.out_proj", "hidden", heads)
        yield row(f"{role}_norm", f"{module}_layer_norm", "hidden")
    yield row("mlp.in", "fc1", ffn, "hidden")
    yield row("mlp.down", "fc2", "hidden", ffn)
    yield row("mlp_norm", "final_layer_norm", "hidden")


_HEAD = Row("head", "lm_head", ("vocab", "hidden"))

T5 = Family(
    "t5",
    (Row("embed", "shared", ("vocab", "hidden"), stage="first"), *_t5_stack(ENCODER), *_t5_stack(DECODER), _HEAD),
    _t5_sizes,
    defaults={
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "decoder_start_token_id": 0,
    },
    prefix="",
    buffers=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",),
    aliases={f"{stack}.embed_tokens.weight": "shared.weight" for stack in STACKS},
    adapt=_t5_config,
)
BART = Family(
    "bart",
    (
        Row("embed", "model.shared", ("vocab", "hidden"), stage="first"),
        *_bart_stack(ENCODER),
        *_bart_stack(DECODER),
        _HEAD,
        Row("logits_bias", "final_logits_bias", ("one", "vocab"), bare=True, optional=True),
    ),
    _bart_sizes,
    defaults={
        "vocab_size": 50265,
        "d_model": 1024,
        "max_position_embeddings": 1024,
        **{f"{s}_{key}": n for s in STACKS for key, n in (("layers", 12), ("attention_heads", 16), ("ffn_dim", 4096))},
        "activation_function": "gelu",
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
    },
    buffers=("*coder.version", "*.embed_positions._float_tensor"),
    aliases={f"model.{stack}.embed_tokens.weight": "model.shared.weight" for stack in STACKS},
    aliases_need_tying=True,
)

FAMILIES = (T5, BART)
