"""Meta's names for a Llama, and its order of the query and key rows. torchtitan keeps both."""

from collections.abc import Sequence

import numpy as np

from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.schema import Slot
from reshard.layouts.rules import Rule
from reshard.tensors.tensor import Tensor


def rope_pairs(model: Model, slots: Sequence[Slot], parts: Sequence[Tensor]) -> Tensor:
    """A `Join` for whole query or key heads of d rows: Meta's rows 2j and 2j + 1 are Hugging Face's j and d/2 + j."""
    [part], head_dim = parts, model.axes[slots[0]][0].unit
    if head_dim % 2:
        raise InputError(f"rotary embeddings need an even head size, and the config gives {head_dim}")
    return part.take(0, np.arange(part.shape[0]).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel())


META_RULES = (
    Rule("tok_embeddings.weight", "embed"),
    Rule("layers.{layer}.attention.wq.weight", "attn.q", rope_pairs),
    Rule("layers.{layer}.attention.wk.weight", "attn.k", rope_pairs),
    Rule("layers.{layer}.attention.wv.weight", "attn.v"),
    Rule("layers.{layer}.attention.wo.weight", "attn.o"),
    Rule("layers.{layer}.feed_forward.w1.weight", "mlp.gate"),
    Rule("layers.{layer}.feed_forward.w2.weight", "mlp.down"),
    Rule("layers.{layer}.feed_forward.w3.weight", "mlp.up"),
    Rule("layers.{layer}.attention_norm.weight", "attn_norm"),
    Rule("layers.{layer}.ffn_norm.weight", "mlp_norm"),
    Rule("norm.weight", "norm"),
    Rule("output.weight", "head"),
)
