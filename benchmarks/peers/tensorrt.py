"""Plain load, rearrange and save scripts for TensorRT-LLM's layouts: `tensorrt.py JOB SRC DST TP HF_CONFIG`."""

import json
import re
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

# Hugging Face's Llama names in a layer, with TensorRT-LLM's and the axis that is cut.
LAYER = {
    "input_layernorm": ("input_layernorm", None),
    "post_attention_layernorm": ("post_layernorm", None),
    "self_attn.o_proj": ("attention.dense", 1),
    "mlp.gate_proj": ("mlp.fc", 0),
    "mlp.up_proj": ("mlp.gate", 0),
    "mlp.down_proj": ("mlp.proj", 1),
}
ENDS = {
    "model.embed_tokens": ("transformer.vocab_embedding", None),
    "model.norm": ("transformer.ln_f", None),
    "lm_head": ("lm_head", 0),
}


def load_hf(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def llama_names(config):
    yield from ((hf, *rest) for hf, rest in ENDS.items())
    for n in range(config["num_hidden_layers"]):
        for hf, (name, axis) in LAYER.items():
            yield f"model.layers.{n}.{hf}", f"transformer.layers.{n}.{name}", axis


def to_checkpoint(src, dst, tp, config):
    state = load_hf(src)
    for t in range(tp):
        rank = {}
        for hf, name, axis in llama_names(config):
            tensor = state[f"{hf}.weight"]
            rank[f"{name}.weight"] = tensor if axis is None else tensor.chunk(tp, axis)[t].contiguous()
        for n in range(config["num_hidden_layers"]):
            parts = [state[f"model.layers.{n}.self_attn.{x}_proj.weight"].chunk(tp)[t] for x in "qkv"]
            rank[f"transformer.layers.{n}.attention.qkv.weight"] = torch.cat(parts)
        save_file(rank, dst / f"rank{t}.safetensors")


def from_checkpoint(src, dst, tp, config):
    ranks, state = [load_file(src / f"rank{t}.safetensors") for t in range(tp)], {}
    for hf, name, axis in llama_names(config):
        parts = [rank[f"{name}.weight"] for rank in ranks]
        state[f"{hf}.weight"] = parts[0] if axis is None else torch.cat(parts, axis)
    q = config["hidden_size"] // tp
    kv = q * config["num_key_value_heads"] // config["num_attention_heads"]
    for n in range(config["num_hidden_layers"]):
        split = [rank[f"transformer.layers.{n}.attention.qkv.weight"].split([q, kv, kv]) for rank in ranks]
        for x, parts in zip("qkv", zip(*split)):
            state[f"model.layers.{n}.self_attn.{x}_proj.weight"] = torch.cat(parts)
    save_file(state, dst / "model.safetensors", {"format": "pt"})


def to_bin(src, dst, tp, config):
    state = load_hf(src)
    for name, tensor in state.items():
        if name == "shared.weight" or "layer_norm" in name:
            tensor.numpy().tofile(dst / f"{name}.bin")
            continue
        if re.search(r"\.[kv]\.weight", name):
            continue
        tensor = tensor.T if "relative" in name else tensor
        group = [state[name.replace(".q.", f".{x}.")] for x in "qkv"] if ".q." in name else [tensor]
        axis = 1 if re.search(r"\.w?o\.weight", name) else 0
        stem = name.replace(".q.", ".qkv.").replace("wi_0", "wi").replace("wi_1", "wi2")
        for t in range(tp):
            parts = [member.chunk(tp, axis)[t] for member in group]
            (torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()).numpy().tofile(dst / f"{stem}.{t}.bin")


def from_bin(src, dst, tp, config):
    def read(path, *shape):
        return torch.from_file(str(path), size=path.stat().st_size // 2, dtype=torch.float16).view(shape)

    width, state = config["d_model"], {}
    for path in src.glob("*.weight.bin"):
        state[path.stem] = read(path, -1, width) if path.stem == "shared.weight" else read(path, width)
    for path in src.glob("*.0.bin"):
        stem = path.name.removesuffix(".0.bin")
        files = [src / f"{stem}.{t}.bin" for t in range(tp)]
        if "relative" in stem:
            state[stem] = torch.cat([read(file, config["num_heads"] // tp, -1) for file in files]).T.contiguous()
        elif ".qkv." in stem:
            for x, parts in zip("qkv", zip(*(read(file, 3, -1, width) for file in files))):
                state[stem.replace("qkv", x)] = torch.cat(parts)
        elif re.search(r"\.w?o\.weight", stem):
            state[stem] = torch.cat([read(file, width, -1) for file in files], 1)
        else:
            name = stem.replace(".wi.", ".wi_0.").replace(".wi2.", ".wi_1.")
            state[name] = torch.cat([read(file, -1, width) for file in files])
    save_file(state, dst / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    job, src, dst, tp, config = sys.argv[1:]
    Path(dst).mkdir()
    jobs = {function.__name__: function for function in (to_checkpoint, from_checkpoint, to_bin, from_bin)}
    jobs[job](Path(src), Path(dst), int(tp), json.loads(Path(config).read_text()))
