"""Tiny dense models with a tokenizer, and mergekit-moe configs over them."""

import functools
import json

import pytest
import torch
import yaml

from tests.support import models

WORDS = "write a story poem about the sea fix bug in this code sum of two and three solve it now please"
PROMPTS = [
    {"positive_prompts": ["write a story about the sea", "a poem"], "negative_prompts": ["fix the bug", "sum"]},
    {"positive_prompts": ["fix the bug in this code", "code", "fix it"], "negative_prompts": ["a poem please"]},
    {"positive_prompts": ["sum of two and three", "solve it now"]},
]
SHARED_PROMPTS = {"positive_prompts": ["please", "this and the"]}


def save_tokenizer(folder):
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import BPE
    from tokenizers.trainers import BpeTrainer

    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = BpeTrainer(vocab_size=60, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([WORDS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special | {"tokenizer_class": "PreTrainedTokenizerFast"}))


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """`dense("llama", 2)` is the folder of a tiny model with its own values. Do not change it."""

    @functools.cache
    def make(model_type="llama", seed=0, dtype="bfloat16", **changes):
        folder = tmp_path_factory.mktemp(f"{model_type}{seed}-")
        config = models.DECODER | {"tie_word_embeddings": model_type == "qwen2"} | changes
        models.build(model_type, config, getattr(torch, dtype), seed=seed).save_pretrained(folder)
        save_tokenizer(folder)
        return str(folder)

    return make


def write_recipe(folder, base, experts, shared=None, **keys):
    """Each expert is a path, or an entry. Entries get prompts of their own, unless the gate mode is random."""
    prompts = PROMPTS if keys.setdefault("gate_mode", "random") != "random" else [{}] * len(experts)
    entries = [own | (e if isinstance(e, dict) else {"source_model": str(e)}) for e, own in zip(experts, prompts)]
    path = folder / "moe.yml"
    recipe = {"base_model": str(base), "experts": entries} | ({"shared_experts": [shared]} if shared else {})
    path.write_text(yaml.safe_dump(recipe | keys))
    return path


def distance(values, distribution):
    """Kolmogorov and Smirnov's statistic, times the root of the count: below 1.95 in 999 true samples of 1000."""
    ordered = values.flatten().double().sort().values
    expected = distribution.cdf(ordered)
    return float((torch.arange(0.5, len(ordered)) / len(ordered) - expected).abs().max()) * len(ordered) ** 0.5
