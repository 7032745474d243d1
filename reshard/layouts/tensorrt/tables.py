"""The tensors in each rank file of a TensorRT-LLM checkpoint."""

from collections.abc import Mapping
from typing import NamedTuple

from reshard.families.model import Model
from reshard.families.schema import EMBED, Slot
from reshard.families.tables.seq2seq import BART_UNUSED_POSITIONS, DECODER, ENCODER, STACKS
from reshard.layouts.base import Named, Parallel, Rank
from reshard.layouts.rules import Rule, arrange
from reshard.layouts.spread import CUTS, Cut, Spread, equal_stages, even, first_stages_longer, padded
from reshard.tensors.tensor import Tensor

_LAYER = "transformer.layers.{layer}."
_PADDED = padded(lambda tp: tp)
# The table that the late T5 decoder holds beside the copies in its layers.
TOP_TABLE = "rel_attn_table"
HEAD_NAME = "lm_head.weight"


class Variant(NamedTuple):
    """How checkpoints of one model and one parallel size differ."""

    early: bool = False
    top_table: bool = True
    # The axis of the embedding that is cut, if any.
    embedding_axis: int | None = None


def stacks_of(model: Model) -> tuple[str, ...]:
    """The stacks, each with a folder of its name; a decoder-only model has one with no name."""
    return STACKS if "encoder_layers" in model.sizes else ("",)


def in_folder(stack: str, name: str) -> str:
    return f"{stack}/{name}" if stack else name


def rank_file(stack: str, number: int) -> str:
    return in_folder(stack, f"rank{number}.safetensors")


def _attention(name: str, role: str) -> list[Rule]:
    return [Rule(name + ".qkv.{param}", [f"{role}.{x}" for x in "qkv"]), Rule(name + ".dense.{param}", f"{role}.o")]


def _mlp(layer: str, model: Model) -> list[Rule]:
    """`fc` is the branch that is activated, and `gate` the one that is not: the reverse of Llama's words."""
    gated = any(slot.role == "mlp.gate" for slot in model.tensors)
    names = {"mlp.in": "fc", "mlp.gate": "fc", "mlp.up": "gate" if gated else "fc", "mlp.down": "proj"}
    return [Rule(f"{layer}mlp.{name}.{{param}}", role) for role, name in names.items()]


def _decoder_only_rules(model: Model) -> list[Rule]:
    return [
        Rule("transformer.vocab_embedding.weight", "embed"),
        Rule(_LAYER + "input_layernorm.{param}", "attn_norm"),
        *_attention(_LAYER + "attention", "attn"),
        Rule(_LAYER + "post_layernorm.{param}", "mlp_norm"),
        *_mlp(_LAYER, model),
        Rule(_LAYER + "mlp.router.weight", "router"),
        Rule(_LAYER + "mlp.fc.weight", ("expert.up", "expert.gate")),
        Rule(_LAYER + "mlp.proj.weight", "expert.down"),
        Rule("transformer.ln_f.{param}", "norm"),
        Rule("lm_head.{param}", "head"),
    ]


def _stack_rules(model: Model, stack: str, early: bool) -> list[Rule]:
    layer = f"{stack}_layers.{{layer}}." if early else _LAYER
    embedding = "embedding." if early else "transformer."
    attention = layer + ("attention" if stack == ENCODER else "self_attention")
    return [
        Rule(embedding + "vocab_embedding.weight", "embed"),
        Rule(embedding + "position_embedding.weight", "positions"),
        Rule(embedding + ("embedding_layernorm" if early else "ln_embed") + ".{param}", "embed_norm"),
        Rule(attention + "_layernorm.{param}", "attn_norm"),
        *_attention(attention, "attn"),
        Rule(attention + ".rel_attn_table", "relative_bias", transposed=True),
        Rule(layer + "cross_attention_layernorm.{param}", "cross_norm"),
        *_attention(layer + "cross_attention", "cross"),
        Rule(layer + "mlp_layernorm.{param}", "mlp_norm"),
        *_mlp(layer, model),
        Rule(("final_layernorm" if early else "transformer.ln_f") + ".{param}", "norm"),
        Rule(HEAD_NAME, "head"),
    ]


def _spread(model: Model, variant: Variant) -> Spread:
    two_stacks = stacks_of(model) == STACKS
    embedding: dict[int | None, Mapping[str, Cut]] = {None: {}, 0: {"vocab": _PADDED}, 1: {"hidden": even}}
    return Spread(
        {**CUTS, "vocab": even if two_stacks and variant.early else _PADDED},
        {"embed": embedding[variant.embedding_axis]},
        equal_stages if two_stacks or variant.early else first_stages_longer,
        local_layers=True,
        local_experts=True,
        ends_everywhere=two_stacks,
    )


def _decoder_only_state(model: Model, rank: Rank, parts: Mapping[Slot, Tensor]) -> Named:
    if rank.tp and model.family and model.family.name == "gptj":
        # GPT-J adds this bias before the all-reduce, and the loader zeroes it on all but the first rank.
        biases = {slot: part for slot, part in parts.items() if slot[:2] == ("mlp.down", "bias")}
        parts = {**parts, **{slot: Tensor.zeros(part.dtype, part.shape) for slot, part in biases.items()}}
    return arrange(model, _decoder_only_rules(model), parts)


def _stack_state(model: Model, stack: str, parts: Mapping[Slot, Tensor], variant: Variant) -> Named:
    own = {slot: part for slot, part in parts.items() if slot == EMBED or (slot.stack or DECODER) == stack}
    if positions := own.get(slot := Slot("positions", stack=stack)):
        own[slot] = positions.narrow(0, BART_UNUSED_POSITIONS, positions.shape[0])
    top = {}
    if table := own.pop(Slot("relative_bias", stack=stack), None):
        own |= {slot._replace(role="relative_bias"): table for slot in own if slot.role == "attn_norm"}
        top = {TOP_TABLE: table.transposed()} if stack == DECODER and variant.top_table else {}
    return arrange(model, _stack_rules(model, stack, variant.early), own) | top


def rank_states(model: Model, parallel: Parallel, variant: Variant) -> dict[str, Named]:
    """The tensors of every rank file, by its path."""
    shares = _spread(model, variant).shares(model, parallel)
    return {
        rank_file(stack, number): _stack_state(model, stack, parts, variant)
        if stack
        else _decoder_only_state(model, rank, parts)
        for stack in stacks_of(model)
        for number, (rank, parts) in enumerate(shares.items())
    }
