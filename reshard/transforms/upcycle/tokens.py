"""Prompts as token ids, by the base model's tokenizer."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reshard.errors import InputError
from reshard.families.model import Model
from reshard.storage.stores import read
from reshard.transforms.upcycle.recipe import Expert


class Batch(NamedTuple):
    """One list of prompts. In mergekit's formulas it is padded on the left, to its longest, with the `pad` token."""

    prompts: Sequence[Sequence[int]]
    pad: int

    @property
    def length(self) -> int:
        return max(map(len, self.prompts))


class Contrast(NamedTuple):
    """What one row of a router points towards, and away from."""

    positive: Batch
    negative: Batch | None


def _tokenizer(base: Model, files: Sequence[str]) -> Any:
    """transformers gets a copy of the tokenizer's data files alone, so no code of the model's can run."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InputError("routers from prompts need transformers: pip install 'reshard[routers]'") from None
    if not files:
        raise InputError("base_model has no tokenizer, which prompts need; --config FOLDER brings one along")
    assert base.family is not None
    config = {key: value for key, value in base.config.items() if key != "auto_map"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"model_type": base.family.name}))
        for name in files:
            if "/" not in name:
                content = base.side_files[name]
                Path(folder, name).write_bytes(content if isinstance(content, bytes) else read(content))
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # The libraries raise every type, bare Exception included, for a damaged file.
            cause = "it needs code of its own, which reshard never runs" if "custom code" in str(error) else repr(error)
            raise InputError(
                f"cannot load the tokenizer of base_model: {cause}; gate_mode: random needs none"
            ) from None


def tokenise(base: Model, files: Sequence[str], experts: Sequence[Expert]) -> list[Contrast]:
    """`files` names the tokenizer's among the base's side files."""
    tokenizer, vocab = _tokenizer(base, files), base.sizes["vocab"].count
    pad = next((token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None), 0)

    def batch(texts: Sequence[str]) -> Batch:
        prompts = tokenizer([(tokenizer.bos_token or "") + text for text in texts], add_special_tokens=False).input_ids
        for text, ids in zip(texts, prompts):
            if not ids:
                raise InputError(f"the prompt {text!r} has no tokens; remove it")
            if (largest := max(pad, *ids)) >= vocab:
                raise InputError(
                    f"the prompt {text[:60]!r} has the token {largest}, but base_model has only {vocab} embeddings; "
                    "its tokenizer belongs to another model"
                )
        return Batch(prompts, pad)

    return [
        Contrast(batch(e.positive_prompts), batch(e.negative_prompts) if e.negative_prompts else None) for e in experts
    ]
