"""Fetch the public models that tests use. Tests themselves run offline, and skip a model that is absent."""

import sys

from huggingface_hub import snapshot_download

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small", "google/flan-t5-small")

for repo in MODELS:
    try:
        snapshot_download(repo, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.model"], ignore_patterns=["*/*"])
    except OSError as error:
        print(f"could not download {repo}: {error}", file=sys.stderr)
