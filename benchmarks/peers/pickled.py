"""Plain scripts for the JAX, split and picotron layouts: load everything, rearrange it, and save it.

Usage: pickled.py DIRECTION SRC DST [SIZE...]
"""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

# A layer's leaves in a JAX shard: the Hugging Face name, and the axis that is cut or what stands in for one.
JAX_LAYER = {f"attn.{x}_proj.weight": 0 for x in "qvk"} | {"attn.out_proj.weight": 1}
JAX_LAYER |= {"mlp.fc_in.bias": 0, "mlp.fc_in.weight": 0, "mlp.fc_out.bias": "sum", "mlp.fc_out.weight": 1}
JAX_LAYER |= {"ln_1.bias": "first", "ln_1.weight": "first"}
JAX_HEAD = {
    "lm_head.bias": 0,
    "lm_head.weight": 0,
    "transformer.ln_f.bias": "first",
    "transformer.ln_f.weight": "first",
}
WTE = "transformer.wte.weight"
SPLIT_NAMES = {".attn.": ".attn.attention.", "fc_in": "c_fc", "fc_out": "c_proj"}
PICOTRON_NAMES = {"model.embed_tokens": "embedding", "model.layers": "decoder_layers", "model.norm": "final_norm"}
PICOTRON_NAMES |= {"lm_head": "final_proj", ".self_attn.": ".attention.", ".o_proj": ".out_proj"}


def load_hf(folder):
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def save_hf(state, folder):
    save_file({name: t.contiguous() for name, t in state.items()}, folder / "model.safetensors", {"format": "pt"})


def renamed(name, pairs, backwards=False):
    for old, new in pairs.items():
        name = name.replace(new, old) if backwards else name.replace(old, new)
    return name


def jax_leaves(layers):
    inner = {
        f"transformer.h.{n}.{name}": how for n in sorted(map(str, range(layers))) for name, how in JAX_LAYER.items()
    }
    return {"embedding bias": "sum", WTE: 0} | inner | JAX_HEAD


def hf_to_jax(source, out, shards):
    state = load_hf(source)
    state["embedding bias"] = torch.zeros_like(state[WTE][0])
    for s in range(shards):
        arrays = []
        for name, how in jax_leaves(len(state) // 10).items():
            leaf = state[name]
            if how == "sum":
                leaf = leaf / shards
            elif how == "first":
                leaf = torch.full_like(leaf, name.endswith("weight")) if s else leaf
            else:
                leaf = leaf.chunk(shards, how)[s]
            arrays.append((leaf if name == WTE else leaf.t()).contiguous().view(torch.int16).numpy().view("V2"))
        arrays.append(np.int32(0))
        (out / f"shard_{s}").mkdir()
        for k, piece in enumerate(np.array_split(np.arange(len(arrays)), 16)):
            np.savez(out / f"shard_{s}/{k}.npz", *(arrays[i] for i in piece))


def jax_to_hf(source, out, shards):
    stored = [[a for k in range(16) for a in np.load(source / f"shard_{s}/{k}.npz").values()] for s in range(shards)]
    state = {}
    for i, (name, how) in enumerate(jax_leaves(len(stored[0]) // 10).items()):
        parts = [torch.from_numpy(arrays[i].view("i2")).view(torch.bfloat16) for arrays in stored]
        if how in ("sum", "first"):
            state[name] = torch.stack(parts).sum(0) if how == "sum" else parts[0]
        elif name == WTE or parts[0].ndim == 1:
            state[name] = torch.cat(parts)
        else:
            state[name] = torch.cat(parts, 1 - how).t().contiguous()
    state[WTE] += state.pop("embedding bias")
    save_hf(state, out)


def hf_to_split(source, out, positions):
    state = {renamed(name, SPLIT_NAMES): tensor for name, tensor in load_hf(source).items()}
    mask = torch.ones(1, 1, positions, positions).tril()
    for layer in range(len(state) // 10):
        state[f"transformer.h.{layer}.attn.attention.bias"] = mask
        state[f"transformer.h.{layer}.attn.attention.masked_bias"] = torch.tensor(-1e9)
    for number, tensor in enumerate(state.values()):
        torch.save(tensor, out / f"b{number}.pt")
    torch.save({name: f"b{number}.pt" for number, name in enumerate(state)}, out / "m.pt")


def split_to_hf(source, out):
    index = {name: file for name, file in torch.load(source / "m.pt").items() if not name.endswith(("n.bias", "_bias"))}
    save_hf({renamed(name, SPLIT_NAMES, True): torch.load(source / file) for name, file in index.items()}, out)


def picotron_axis(name):
    return None if "norm" in name else int("out_proj" in name or "down_proj" in name)


def picotron_file(t, tp, p, pp):
    return f"weights_tp_rank_world_size={t}_{tp}_pp_rank_world_size={p}_{pp}.pth"


def load_picotron(source, tp, pp, kinds=()):
    """By name, each whole weight followed by the given kinds of its moments."""
    wholes = {}
    for p in range(pp):
        ranks = [torch.load(source / picotron_file(t, tp, p, pp)) for t in range(tp)]
        for index, name in enumerate(ranks[0]["model"]):
            held = [[rank["model"][name], *(rank["optimizer"]["state"][index][k] for k in kinds)] for rank in ranks]
            axis = picotron_axis(name)
            wholes[name] = [parts[0] if axis is None else torch.cat(parts, axis) for parts in zip(*held)]
    return wholes


def save_picotron(wholes, out, tp, pp, kinds=()):
    layers = len(wholes) // 9
    inner = ["input_layernorm", "post_attention_layernorm", *(f"attention.{x}_proj" for x in ("q", "k", "v", "out"))]
    inner += [f"mlp.{x}_proj" for x in ("up", "gate", "down")]
    for p, stage in enumerate(np.array_split(np.arange(layers), pp)):
        names = ["embedding"] * (p == 0) + [f"decoder_layers.{n}.{name}" for n in stage for name in inner]
        names += ["final_norm", "final_proj"][:: 1 if pp > 1 else -1] * (p == pp - 1)
        for t in range(tp):
            model, state = {}, {}
            for index, name in enumerate(f"{name}.weight" for name in names):
                axis = picotron_axis(name)
                model[name], *moments = (w if axis is None else w.chunk(tp, axis)[t].clone() for w in wholes[name])
                state |= {index: {"step": torch.tensor(3.0), **dict(zip(kinds, moments))}} if kinds else {}
            group = {"lr": 3e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
            optimizer = {"state": state, "param_groups": [group | {"params": list(range(len(names)))}]}
            saved = {"model": model, "optimizer": optimizer, "trained_steps": 0, "trained_tokens": 0}
            torch.save(saved, out / picotron_file(t, tp, p, pp))


def hf_to_picotron(source, out, tp, pp):
    save_picotron({renamed(name, PICOTRON_NAMES): [t] for name, t in load_hf(source).items()}, out, tp, pp)


def picotron_to_hf(source, out, tp, pp):
    save_hf({renamed(name, PICOTRON_NAMES, True): t for name, [t] in load_picotron(source, tp, pp).items()}, out)


def picotron_to_picotron(source, out, tp, pp, new_tp, new_pp):
    kinds = ("exp_avg", "exp_avg_sq")
    save_picotron(load_picotron(source, tp, pp, kinds), out, new_tp, new_pp, kinds)


def hf_to_trained_picotron(source, out, tp, pp):
    """Not a baseline: a checkpoint with moments, to reshard."""
    wholes = {renamed(name, PICOTRON_NAMES): [t, -t, t * t] for name, t in load_hf(source).items()}
    save_picotron(wholes, out, tp, pp, ("exp_avg", "exp_avg_sq"))


if __name__ == "__main__":
    direction, source, out, *sizes = sys.argv[1:]
    Path(out).mkdir()
    globals()[direction](Path(source), Path(out), *map(int, sizes))
