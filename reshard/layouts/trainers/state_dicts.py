"""A trainer's state dict of whole tensors, under whichever names it bears."""

import re
from collections.abc import Mapping
from dataclasses import replace

from reshard.errors import InputError
from reshard.families.model import Findings, Model
from reshard.layouts.hf_names import from_named
from reshard.layouts.source import Source
from reshard.layouts.trainers.titan import from_titan, is_titan
from reshard.tensors.tensor import Tensor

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
