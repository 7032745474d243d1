"""Layouts whose trainers keep the head apart from the embedding."""

from reshard.families.config import with_text
from reshard.families.model import Model


def untied(model: Model) -> Model:
    """With a config that says so, and a head of its own if the model has tensors."""
    model = model.with_head() if model.tensors else model
    if not model.settings.get("tie_word_embeddings"):
        return model
    return model.but(config=with_text(model.config, {"tie_word_embeddings": False}))
