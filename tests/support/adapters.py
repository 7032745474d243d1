"""LoRA adapters made by peft, and peft's own merge of them."""

import warnings

import torch

from tests.support import models

ATTENTION = ["q_proj", "v_proj", "o_proj"]


def trained(base, auto="AutoModelForCausalLM", vocab_size=None, **settings):
    """A peft model whose every trainable tensor has moved."""
    import peft

    model = models.load(base, auto)
    torch.manual_seed(1)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(
            model, peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": ATTENTION} | settings)
        )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn(parameter.shape) * 0.1)
    return model


def save(model, folder):
    """`folder/adapter`, and peft's merge of it in F32 as `folder/expected`."""
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder / "adapter")
        model.merge_and_unload().save_pretrained(folder / "expected")
    return folder / "adapter", folder / "expected"


def assert_within_one_rounding(actual, exact, dtype=torch.float32):
    """Half a unit in the last place of `dtype`, and what the order of an F32 sum can change."""
    assert sorted(actual) == sorted(exact)
    for name, tensor in exact.items():
        assert (actual[name].dtype, actual[name].shape) == (dtype, tensor.shape), name
        bound = tensor.abs() * torch.finfo(dtype).eps / 2 + tensor.abs().max() * 4 * torch.finfo(torch.float32).eps
        assert ((actual[name].float() - tensor).abs() <= bound).all(), name
