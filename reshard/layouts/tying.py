"""Whether the head is the embedding: the tensors decide, and the config is made to agree."""

import re

import numpy as np

from reshard.containers.fetch import Fetcher
from reshard.errors import InputError, listed
from reshard.families.config import text_config, with_text
from reshard.families.model import Model
from reshard.families.schema import EMBED, HEAD, Config
from reshard.layouts.source import Source
from reshard.tensors.quantised import is_scaled
from reshard.tensors.tensor import Tensor
from reshard.units import MIB

_TIE = "tie_word_embeddings"
_SAMPLES = 32
_LAST_ROWS = 512


def is_language_model(config: Config) -> bool:
    """Whether the architecture has a head over the vocabulary, as a classifier or a bare base model has not."""
    return bool(
        re.search(
            r"(Causal|Masked|Seq2Seq|For)LM|LMHead|Generation|DoubleHeads", str(config.get("architectures") or "ForLM")
        )
    )


def with_tying(config: Config, tied: bool) -> Config:
    """In a wrapper, transformers 4 asks the text model's config and 5 the wrapper's."""
    return with_text(config | {_TIE: tied}, {_TIE: tied})


def may_be_tied(model: Model) -> bool:
    """With no family to give the default, a silent config means tied, as transformers 4 wrote it."""
    return is_language_model(model.config) and bool(model.settings.get(_TIE, model.family is None))


def with_no_head_stored(model: Model) -> Model:
    """A language model that stores no head is tied, unless its config denies that: then the head is missing."""
    denied = model.settings.get(_TIE) is False and not text_config(model.config).get(_TIE)
    if denied or model.settings.get(_TIE) or not is_language_model(model.config):
        return model
    model.findings.note("the model stores no head, so its config now says that it is tied")
    return model.but(config=with_tying(model.config, True))


def _sample(tensor: Tensor) -> list[Tensor]:
    """All of a small tensor; otherwise rows from all over it, and the last ones, where added tokens are."""
    rows = tensor.shape[0]
    if tensor.nbytes <= 4 * MIB or rows <= _LAST_ROWS:
        return [tensor]
    starts = [rows * k // _SAMPLES for k in range(_SAMPLES)]
    return [*(tensor.narrow(0, start, start + 4) for start in starts), tensor.narrow(0, rows - _LAST_ROWS, rows)]


def look_equal(a: Tensor, b: Tensor) -> bool:
    if a is b or (a.dtype, a.shape) != (b.dtype, b.shape) or is_scaled(a) or is_scaled(b):
        return a is b
    arrays = Fetcher().arrays(_sample(a) + _sample(b))
    return all(map(np.array_equal, arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]))


def settle_tying(source: Source, model: Model) -> Model:
    """If samples differ, keep both tensors and untie the config. Otherwise they are copies, compared in full later."""
    if HEAD not in model.tensors or EMBED not in model.tensors or not model.settings.get(_TIE):
        return model
    embed, head = model.tensors[EMBED], model.tensors[HEAD]
    if not look_equal(embed, head):
        model.findings.note("the stored head differs from the embedding, so both are kept and the config is untied")
        return model.but(config=with_tying(model.config, False))
    model.findings.drop([model.name_of(HEAD)], "a copy of the tied embedding")
    tensors = {slot: tensor for slot, tensor in model.tensors.items() if slot != HEAD}
    return model.but(tensors=tensors | {EMBED: source.combine(model.name_of(EMBED), [embed, head])})


def untied(model: Model) -> Model:
    """For trainers that keep the two apart: with a config that says so, and a head if the model has tensors."""
    if model.tensors:
        model = model.with_head()
        if missing := [model.name_of(slot) for slot in model.axes if slot not in model.tensors]:
            raise InputError(f"the target layout needs a whole language model, and this one lacks:{listed(missing)}")
    return model.but(config=with_tying(model.config, False)) if model.settings.get(_TIE) else model
