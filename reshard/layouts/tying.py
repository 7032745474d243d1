"""A head that is stored although the config says that it is tied to the embedding."""

import numpy as np

from reshard.containers.fetch import Fetcher
from reshard.families.config import with_text
from reshard.families.model import Model
from reshard.families.schema import EMBED, HEAD
from reshard.layouts.source import Source
from reshard.tensors.quantised import is_scaled
from reshard.tensors.tensor import Tensor
from reshard.units import MIB

_SAMPLES = 32
_LAST_ROWS = 512


def _sample(tensor: Tensor) -> list[Tensor]:
    """All of a small tensor; otherwise rows from all over it, and the last ones, where added tokens are."""
    rows = tensor.shape[0]
    if tensor.nbytes <= 4 * MIB or rows <= _LAST_ROWS:
        return [tensor]
    starts = [rows * k // _SAMPLES for k in range(_SAMPLES)]
    return [*(tensor.narrow(0, start, start + 4) for start in starts), tensor.narrow(0, rows - _LAST_ROWS, rows)]


def _look_equal(a: Tensor, b: Tensor) -> bool:
    if a.dtype != b.dtype or is_scaled(a) or is_scaled(b):
        return False
    arrays = Fetcher().arrays(_sample(a) + _sample(b))
    return all(map(np.array_equal, arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]))


def settle_tying(source: Source, model: Model) -> Model:
    """If samples differ, keep both tensors and untie the config. Otherwise they are copies, compared in full later."""
    if HEAD not in model.tensors or EMBED not in model.tensors or not model.settings.get("tie_word_embeddings"):
        return model
    embed, head = model.tensors[EMBED], model.tensors[HEAD]
    if not _look_equal(embed, head):
        model.findings.note("the stored head differs from the embedding, so both are kept and the config is untied")
        return model.but(config=with_text(model.config, {"tie_word_embeddings": False}))
    model.findings.drop([model.name_of(HEAD)], "a copy of the tied embedding")
    tensors = {slot: tensor for slot, tensor in model.tensors.items() if slot != HEAD}
    return model.but(tensors=tensors | {EMBED: source.combine(model.name_of(EMBED), [embed, head])})
