"""Tiny real models whose sizes all differ, and ways to judge a folder by its real consumers."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

DECODER = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONFIGS = {
    "llama": DECODER | {"head_dim": 16, "attention_bias": True, "mlp_bias": True},
    "mistral": DECODER | {"head_dim": 16},
    "qwen2": DECODER | {"tie_word_embeddings": True},
    "qwen3": DECODER | {"head_dim": 16},
    "gemma2": DECODER | {"head_dim": 16},
    "gemma3_text": DECODER | {"head_dim": 16},
    "phi3": DECODER,
    "gpt2": {"vocab_size": 101, "n_embd": 48, "n_inner": 80, "n_layer": 3, "n_head": 4, "n_positions": 64},
    "gpt_neox": {key: value for key, value in DECODER.items() if key != "num_key_value_heads"},
    "mixtral": DECODER | {"head_dim": 16, "num_local_experts": 4},
    "qwen2_moe": DECODER | _MOE | {"shared_expert_intermediate_size": 96, "mlp_only_layers": [1]},
    "qwen3_moe": DECODER | _MOE | {"head_dim": 16},
}


def build(model_type, config, dtype=torch.float32, auto="AutoModelForCausalLM", seed=0):
    """A model with random values in every tensor, norms and biases included."""
    import transformers

    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(model_type, **config))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2 + (parameter.ndim == 1) * 0.5)
    return model.to(dtype).eval()


def load(folder, auto="AutoModelForCausalLM", **options):
    """What transformers makes of a folder, with no key missing or unexpected."""
    import transformers

    options = {"dtype": torch.float32, "output_loading_info": True} | options
    model, info = getattr(transformers, auto).from_pretrained(folder, **options)
    assert not any(info.values()), info
    return model.eval()


def logits(folder):
    with torch.no_grad():
        return load(folder)(torch.tensor([[1, 5, 99, 17, 42, 3, 64, 8]])).logits


def tensors(folder, pattern="model*.safetensors"):
    files = sorted(Path(folder).glob(pattern))
    assert files, f"no {pattern} in {folder}"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def assert_same(actual, expected):
    """The same names, dtypes, shapes and bits."""
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(actual[name]), bits(tensor)), name


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def write(folder, state, config=None):
    """A Hugging Face folder from a state dict and a config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def contents(folder, skip=("reshard.json",)):
    """Every file's bytes. The manifest names the source, so it differs between otherwise equal outputs."""
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file() and path.name not in skip)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
