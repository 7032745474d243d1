"""A plain NumPy forward pass over TensorRT-LLM's ranks. It sees only their files, and sums where the engine all-reduces."""

import configparser
import json
import math
import re

import numpy as np
import torch
from safetensors.numpy import load_file


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = {"relu": lambda x: np.maximum(x, 0), "silu": lambda x: x * sigmoid(x)}
ACTIVATIONS |= {"gelu": tanh_gelu, "gelu_new": tanh_gelu}
_LATE_NAMES = {
    r"^(en|de)coder_layers": "transformer.layers",
    r"^embedding\.embedding_layernorm": "transformer.ln_embed",
    r"^embedding\.": "transformer.",
    r"^final_layernorm": "transformer.ln_f",
}


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def linear(rank, name, x):
    return x @ rank[name + ".weight"].T + rank.get(name + ".bias", 0)


def buckets(length, config, causal):
    distance, count = np.arange(length)[None] - np.arange(length)[:, None], config["num_buckets"]
    count = count if causal else count // 2
    side, distance = (0, np.maximum(-distance, 0)) if causal else ((distance > 0) * count, abs(distance))
    exact = count // 2
    ratio = torch.tensor(np.maximum(distance, 1) / exact, dtype=torch.float32)
    far = exact + (ratio.log() / math.log(config["max_distance"] / exact) * (count - exact)).long().numpy()
    return side + np.where(distance < exact, distance, np.minimum(far, count - 1))


class Engine:
    """One folder's model. `stages` holds each pipeline stage's tensor ranks."""

    def __init__(self, config, stages):
        self.config, self.stages, self.tp = config, stages, len(stages[0])

    @classmethod
    def of_checkpoint(cls, folder):
        config = json.loads((folder / "config.json").read_text())
        tp, pp = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
        ranks = [load_file(folder / f"rank{n}.safetensors") for n in range(tp * pp)]
        for early, late in _LATE_NAMES.items():
            ranks = [{re.sub(early, late, name): array for name, array in rank.items()} for rank in ranks]
        return cls(config, [ranks[p * tp : (p + 1) * tp] for p in range(pp)])

    @classmethod
    def of_bin_files(cls, folder, stack, tp):
        parser = configparser.ConfigParser()
        parser.read(folder / "config.ini")
        ini, decoder = parser[stack], stack == "decoder"
        width, heads = ini.getint("d_model"), ini.getint("num_heads")
        config = {
            "hidden_size": width,
            "vocab_size": ini.getint("vocab_size"),
            "num_attention_heads": heads,
            "head_size": ini.getint("d_kv"),
            "num_hidden_layers": ini.getint("num_decoder_layers" if decoder else "num_layers"),
            "norm_epsilon": ini.getfloat("layer_norm_epsilon"),
            "hidden_act": ini["dense_act_fn"],
            "q_scaling": ini.getfloat("q_scaling"),
            "num_buckets": ini.getint("relative_attention_num_buckets"),
            "max_distance": ini.getint("relative_attention_max_distance"),
            "rescale_before_lm_head": ini.getboolean("tie_word_embeddings"),
            "position_embedding_type": parser["structure"]["position_embedding_type"],
            "layernorm_position": 0,
        }

        def read(name, *shape):
            return np.fromfile(folder / f"{name}.bin", ini["weight_data_type"]).reshape(shape)

        def rank(t):
            held = {"transformer.vocab_embedding.weight": read("shared.weight", -1, width)}
            held["transformer.ln_f.weight"] = read(f"{stack}.final_layer_norm.weight", width)
            held["lm_head.weight"] = read(f"lm_head.weight.{t}", -1, width)
            table = read(f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight.{t}", heads // tp, -1)
            modules = {"self_attention": "SelfAttention", "cross_attention": "EncDecAttention"}
            modules = (modules if decoder else {"attention": "SelfAttention"}) | {"mlp": "DenseReluDense"}
            for i in range(config["num_hidden_layers"]):
                for j, (ours, theirs) in enumerate(modules.items()):
                    name, file = f"transformer.layers.{i}.{ours}", f"{stack}.block.{i}.layer.{j}"
                    held[f"{name}_layernorm.weight"] = read(f"{file}.layer_norm.weight", width)
                    mlp = {"fc": "wi", "proj": "wo"} | ({"gate": "wi2"} if ini.getboolean("is_gated_act") else {})
                    for part, leaf in (mlp if ours == "mlp" else {"qkv": "qkv", "dense": "o"}).items():
                        shape = (width, -1) if leaf in ("o", "wo") else (-1, width)
                        held[f"{name}.{part}.weight"] = read(f"{file}.{theirs}.{leaf}.weight.{t}", *shape)
                    held |= {f"{name}.rel_attn_table": table} if j == 0 else {}
            return held

        return cls(config, [[rank(t) for t in range(tp)]])

    def norm(self, ranks, name, x):
        assert all(np.array_equal(rank[name + ".weight"], ranks[0][name + ".weight"]) for rank in ranks)
        rank = ranks[-1]
        x = x - x.mean(-1, keepdims=True) if name + ".bias" in rank else x
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["norm_epsilon"])
        return x * rank[name + ".weight"] + rank.get(name + ".bias", 0)

    def reduced(self, ranks, name, inputs):
        if self.config.get("architecture") == "GPTJForCausalLM":
            return sum(linear(rank, name, x) for rank, x in zip(ranks, inputs))
        return sum(x @ rank[name + ".weight"].T for rank, x in zip(ranks, inputs)) + ranks[-1].get(name + ".bias", 0)

    def rotated(self, x):
        kind = self.config["position_embedding_type"]
        if not kind.startswith("rope"):
            return x
        size, x = self.config.get("rotary_dim", x.shape[-1]), x.copy()
        positions = np.arange(x.shape[1]) / (self.config.get("rotary_scaling") or {"factor": 1})["factor"]
        angles = positions[:, None] * self.config.get("rotary_base", 10000.0) ** (-np.arange(0, size, 2) / size)
        a, b = np.arange(size).reshape(-1, 2).T if kind == "rope_gptj" else np.arange(size).reshape(2, -1)
        cos, sin = np.cos(angles), np.sin(angles)
        x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
        return x

    def attention(self, ranks, name, x, memory=None, causal=False):
        config, outputs = self.config, []
        size, heads = config["head_size"], config["num_attention_heads"] // self.tp
        kv = max(1, config.get("num_key_value_heads", config["num_attention_heads"]) // self.tp)
        for rank in ranks:
            own, other = (
                linear(rank, name + ".qkv", y).reshape(len(y), heads + 2 * kv, size).swapaxes(0, 1)
                for y in (x, x if memory is None else memory)
            )
            k, v = (np.repeat(part, heads // kv, 0) for part in np.split(other[heads:], 2))
            scores = self.rotated(own[:heads]) @ self.rotated(k).swapaxes(1, 2)
            scores = scores / (config.get("q_scaling", 1) * math.sqrt(size))
            if memory is None and config["position_embedding_type"] == "relative":
                scores = scores + rank[name + ".rel_attn_table"][:, buckets(len(x), config, causal)]
            scores = np.where(np.tri(len(x), dtype=bool), scores, -np.inf) if causal else scores
            outputs.append((softmax(scores) @ v).swapaxes(0, 1).reshape(len(x), -1))
        return self.reduced(ranks, name + ".dense", outputs)

    def mlp(self, ranks, name, x):
        if self.config["hidden_act"] == "swiglu":
            return self.experts(ranks, name, x)
        act = ACTIVATIONS[self.config["hidden_act"]]
        gated = name + ".gate.weight" in ranks[0]
        inner = [act(linear(r, name + ".fc", x)) * (linear(r, name + ".gate", x) if gated else 1) for r in ranks]
        return self.reduced(ranks, name + ".proj", inner)

    def experts(self, ranks, name, x):
        config, total = self.config, 0
        ep = config["mapping"].get("moe_ep_size") or (self.tp if config["moe_tp_mode"] == 1 else 1)
        top_k = config.get("moe_top_k") or config["moe"]["top_k"]
        for t, rank in enumerate(ranks):
            scores = linear(rank, name + ".router", x)
            weights = softmax(np.where(scores >= np.sort(scores)[:, -top_k, None], scores, -np.inf))
            fc, proj = rank[name + ".fc.weight"], rank[name + ".proj.weight"]
            for e in range(len(fc)):
                up, gate = np.split(x @ fc[e].T, 2, -1)
                total += weights[:, t % ep * len(fc) + e, None] * ((up * gate * sigmoid(gate)) @ proj[e].T)
        return total

    def layers(self):
        numbers = [{int(n.split(".")[2]) for n in ranks[0] if ".layers." in n} for ranks in self.stages]
        assert sum(map(len, numbers)) == self.config["num_hidden_layers"]
        return [(r, f"transformer.layers.{i}.") for r, found in zip(self.stages, numbers) for i in range(len(found))]

    def head(self, x):
        x = x / math.sqrt(self.config["hidden_size"]) if self.config.get("rescale_before_lm_head") else x
        return np.hstack([linear(rank, "lm_head", x) for rank in self.stages[-1]])[:, : self.config["vocab_size"]]

    def embedded(self, tokens):
        return self.stages[0][-1]["transformer.vocab_embedding.weight"][tokens]

    def causal_logits(self, tokens):
        x = self.embedded(tokens)
        for ranks, layer in self.layers():
            normed = self.norm(ranks, layer + "input_layernorm", x)
            x = x + self.attention(ranks, layer + "attention", normed, causal=True)
            if self.config["architecture"] != "GPTJForCausalLM":
                normed = self.norm(ranks, layer + "post_layernorm", x)
            x = x + self.mlp(ranks, layer + "mlp", normed)
        return self.head(self.norm(self.stages[-1], "transformer.ln_f", x))

    def stack_output(self, tokens, memory=None):
        config, x = self.config, self.embedded(tokens)
        x = x * math.sqrt(config["hidden_size"]) if config.get("has_embedding_scale") else x
        if config.get("has_position_embedding"):
            x = x + self.stages[0][0]["transformer.position_embedding.weight"][: len(tokens)]
        if config.get("has_embedding_layernorm"):
            x = self.norm(self.stages[0], "transformer.ln_embed", x)
        steps = {"self_attention": {"causal": True}, "cross_attention": {"memory": memory}}
        steps = ({"attention": {}} if memory is None else steps) | {"mlp": {}}
        for ranks, layer in self.layers():
            for module, options in steps.items():
                run, name = self.mlp if module == "mlp" else self.attention, layer + module
                if config["layernorm_position"] == 0:
                    x = x + run(ranks, name, self.norm(ranks, name + "_layernorm", x), **options)
                else:
                    x = self.norm(ranks, name + "_layernorm", x + run(ranks, name, x, **options))
        return self.norm(self.stages[-1], "transformer.ln_f", x) if config.get("has_model_final_layernorm", 1) else x


def seq2seq_logits(folder, tp, source, target):
    encoder, decoder = (
        Engine.of_bin_files(folder, stack, tp)
        if (folder / "config.ini").exists()
        else Engine.of_checkpoint(folder / stack)
        for stack in ("encoder", "decoder")
    )
    return decoder.head(decoder.stack_output(target, encoder.stack_output(source)))
