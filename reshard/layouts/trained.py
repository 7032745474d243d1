"""What the readers of trainers' checkpoints share: whose names the tensors bear, and what is left out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from reshard.errors import InputError, listed
from reshard.families.model import Findings, Model
from reshard.layouts.hf_names import from_named
from reshard.layouts.source import Source
from reshard.layouts.titan_names import from_titan, is_titan
from reshard.tensors.tensor import Tensor

OPTIMIZER_STATE, TRAINER_STATE = "optimizer state", "trainer state"

_MEGATRON_NAME = re.compile(r"decoder\.layers\.(\d+\.)?self_attention\.linear_|language_model\.embedding\.word_emb")


def from_trained(source: Source, stored: Mapping[str, Tensor]) -> Model:
    """The model that a trainer's whole tensors make up, under Hugging Face's names or torchtitan's."""
    names = replace(source, findings=Findings()).sift(stored)
    if example := next(filter(_MEGATRON_NAME.search, names), None):
        raise InputError(
            f"{source.folder} holds tensors under Megatron's names, such as {example}. Of Megatron's formats reshard "
            "reads the legacy one and torch_dist, whose metadata.json is written last; is that file missing?"
        )
    return from_titan(source, stored) if is_titan(names) else from_named(source, stored)


@contextmanager
def expecting(what: str, shown: str) -> Iterator[None]:
    """Around code that picks a pickle's records apart: another structure than it expects is bad input."""
    try:
        yield
    except (TypeError, LookupError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{shown} does not hold {what}: {error!r}") from None


def require_ranks(source: Source, template: str, found: Sequence[int], count: int) -> None:
    """Exactly the files of ranks 0 to `count` - 1, where `template` has `{}` for the rank."""
    if extra := [template.format(rank) for rank in found if rank >= count]:
        raise InputError(f"{source.folder} mixes files of different saves; one of {count} ranks has no{listed(extra)}")
    present = set(found)
    if missing := [template.format(rank) for rank in range(min(count, len(present) + 20)) if rank not in present]:
        raise InputError(f"{source.folder} lacks files of its {count} ranks; is it still being saved?{listed(missing)}")
