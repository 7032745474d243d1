"""Large checkpoints with random weights, made quickly."""

import json
from collections.abc import Mapping
from math import prod
from pathlib import Path

import torch
from safetensors.torch import save_file

Shapes = Mapping[str, tuple[int, ...]]

_POOL_NUMEL = 16_777_259  # A prime, so that no two tensors are alike.
_SHARD_NBYTES = 1 << 30


def write_checkpoint(
    folder: Path, shapes: Shapes, config: Mapping[str, object], dtype: torch.dtype = torch.bfloat16
) -> Path:
    """A Hugging Face folder in shards of about 1 GiB."""
    folder.mkdir(parents=True)
    pool = (torch.randn(_POOL_NUMEL, generator=torch.Generator().manual_seed(0)) * 0.02).to(dtype)
    shards: list[list[str]] = [[]]
    nbytes = offset = 0
    for name, shape in shapes.items():
        if nbytes >= _SHARD_NBYTES:
            shards, nbytes = [*shards, []], 0
        shards[-1].append(name)
        nbytes += prod(shape) * dtype.itemsize
    weight_map = {}
    for number, names in enumerate(shards, 1):
        file, state = f"model-{number:05}-of-{len(shards):05}.safetensors", {}
        for name in names:
            numel = prod(shapes[name])
            source = pool if offset + numel <= _POOL_NUMEL else pool.repeat((offset + numel) // _POOL_NUMEL + 1)
            state[name] = source[offset : offset + numel].clone().view(shapes[name])
            offset, weight_map[name] = (offset + numel) % _POOL_NUMEL, file
        save_file(state, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({**config, "dtype": str(dtype).removeprefix("torch.")}))
    return folder


def llama(
    folder: Path,
    layers: int,
    hidden: int = 4096,
    ffn: int = 14336,
    heads: int = 32,
    kv_heads: int = 8,
    vocab: int = 32000,
    dtype: torch.dtype = torch.bfloat16,
) -> Path:
    """By default at Llama 3 8B's widths: 436 MB a layer, and 524 MB for the embedding and the head."""
    kv = hidden // heads * kv_heads
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{x}_proj": (rows, hidden) for x, rows in zip("qkvo", (hidden, kv, kv, hidden))}
    layer |= {"mlp.gate_proj": (ffn, hidden), "mlp.up_proj": (ffn, hidden), "mlp.down_proj": (hidden, ffn)}
    shapes = {"model.embed_tokens.weight": (vocab, hidden)}
    shapes |= {f"model.layers.{n}.{name}.weight": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {"model.norm.weight": (hidden,), "lm_head.weight": (vocab, hidden)}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
    config |= {"hidden_size": hidden, "intermediate_size": ffn, "num_hidden_layers": layers, "vocab_size": vocab}
    return write_checkpoint(
        folder, shapes, config | {"num_attention_heads": heads, "num_key_value_heads": kv_heads}, dtype
    )


def nbytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def of_family(folder: Path, config: Mapping[str, object]) -> Path:
    """Any family that reshard knows, at the sizes of a config."""
    from reshard.families.model import Model
    from reshard.families.registry import find_family
    from reshard.layouts.derive import skeleton
    from reshard.layouts.hf_names import to_named

    config = {**config, "tie_word_embeddings": False}
    named = to_named(skeleton(Model(find_family(config), config), head=True))
    return write_checkpoint(folder, {name: tensor.shape for name, tensor in named.items()}, config)
