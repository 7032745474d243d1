"""Files from outside the project: the real tools' samples, and public models. CI fails where others skip."""

import os
from pathlib import Path

import pytest

SAMPLES = Path(os.environ.get("RESHARD_SAMPLES", Path(__file__).parents[3] / "shared/samples"))


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("RESHARD_CI") else pytest.skip)(f"{what} is not here")


def sample(name):
    require((SAMPLES / name).is_dir(), f"the sample {SAMPLES / name}")
    return SAMPLES / name


def hub_model(repo):
    """A model's folder in the Hugging Face cache, where `make test` downloads it."""
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache(repo, "model.safetensors")
    require(isinstance(weights, str), f"the model {repo}")
    return Path(weights).parent
