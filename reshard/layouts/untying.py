"""Layouts whose trainers keep the head apart from the embedding."""

from reshard.errors import InputError, listed
from reshard.families.config import with_text
from reshard.families.model import Model


def untied(model: Model) -> Model:
    """With a config that says so, and a head of its own if the model has tensors."""
    if model.tensors:
        model = model.with_head()
        if missing := [model.name_of(slot) for slot in model.axes if slot not in model.tensors]:
            raise InputError(f"the target layout needs a whole language model, and this one lacks:{listed(missing)}")
    if not model.settings.get("tie_word_embeddings"):
        return model
    return model.but(config=with_text(model.config, {"tie_word_embeddings": False}))
