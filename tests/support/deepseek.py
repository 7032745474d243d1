"""DeepSeek checkpoints and FP8 arithmetic, written without reshard: names and shapes by hand, and the plain formulas."""

import json
from math import prod

import torch

FP8 = torch.float8_e4m3fn
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": YARN | {"beta_fast": 32, "beta_slow": 1},
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


def _mlp(module, width, hidden):
    return {f"{module}.{x}_proj": (width, hidden) for x in ("gate", "up")} | {f"{module}.down_proj": (hidden, width)}


def _layer(c, layer):
    """The shapes of one layer's linear modules, and of its other tensors."""
    hidden, heads, q, kv = c["hidden_size"], c["num_attention_heads"], c["q_lora_rank"], c["kv_lora_rank"]
    nope, rope, value, width = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"], c["moe_intermediate_size"]
    attention = {"q_a_proj": (q, hidden)} if q else {}
    attention["q_b_proj" if q else "q_proj"] = (heads * (nope + rope), q or hidden)
    attention |= {"kv_a_proj_with_mqa": (kv + rope, hidden), "kv_b_proj": (heads * (nope + value), kv)}
    linear = {f"self_attn.{name}": shape for name, shape in (attention | {"o_proj": (hidden, heads * value)}).items()}
    plain = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,), "self_attn.kv_a_layernorm": (kv,)}
    plain |= {"self_attn.q_a_layernorm": (q,)} if q else {}
    bare = {}
    if index := c.get("index_head_dim"):
        linear |= {"self_attn.indexer.wq_b": (c["index_n_heads"] * index, q), "self_attn.indexer.wk": (index, hidden)}
        plain |= {"self_attn.indexer.weights_proj": (c["index_n_heads"], hidden)}
        bare |= {"self_attn.indexer.k_norm.weight": (index,), "self_attn.indexer.k_norm.bias": (index,)}
    if layer < c["first_k_dense_replace"]:
        linear |= _mlp("mlp", c["intermediate_size"], hidden)
    else:
        plain["mlp.gate"] = (c["n_routed_experts"], hidden)
        bare |= {"mlp.gate.e_score_correction_bias": (c["n_routed_experts"],)} if c["topk_method"] == "noaux_tc" else {}
        linear |= _mlp("mlp.shared_experts", c["n_shared_experts"] * width, hidden)
        for expert in range(c["n_routed_experts"]):
            linear |= _mlp(f"mlp.experts.{expert}", width, hidden)
    if layer >= c["num_hidden_layers"]:
        plain |= dict.fromkeys(("embed_tokens", "shared_head.head"), (c["vocab_size"], hidden))
        plain |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,)) | {"eh_proj": (hidden, 2 * hidden)}
    return linear, plain, bare


def table(config):
    """The safetensors dtype and the shape of every tensor of a block-FP8 release."""
    ends = ("BF16", (config["vocab_size"], config["hidden_size"]))
    found = {"model.embed_tokens.weight": ends}
    for layer in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
        prefix, (linear, plain, bare) = f"model.layers.{layer}.", _layer(config, layer)
        for name, shape in linear.items():
            found[f"{prefix}{name}.weight"] = ("F8_E4M3", shape)
            found[f"{prefix}{name}.weight_scale_inv"] = ("F32", tuple(-(-size // 128) for size in shape))
        found |= {f"{prefix}{name}.weight": ("BF16", shape) for name, shape in plain.items()}
        found |= {prefix + name: ("F32", shape) for name, shape in bare.items()}
    return found | {"model.norm.weight": ("BF16", (config["hidden_size"],)), "lm_head.weight": ends}


def write_sparse(folder, config=V3, count=163):
    """Real headers over files that are all holes, with some scales in another file than their weights."""
    itemsizes, weight_map = {"F8_E4M3": 1, "BF16": 2, "F32": 4}, {}
    tensors = [(name, dtype, shape, prod(shape) * itemsizes[dtype]) for name, (dtype, shape) in table(config).items()]
    folder.mkdir(parents=True)
    for number in range(count):
        file, header, position = f"model-{number + 1:05}-of-{count:06}.safetensors", {}, 0
        held = tensors[len(tensors) * number // count : len(tensors) * (number + 1) // count]
        for name, dtype, shape, nbytes in sorted(held, key=lambda item: (-itemsizes[item[1]], item[0])):
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (position, position + nbytes)}
            position, weight_map[name] = position + nbytes, file
        text = json.dumps(header).encode()
        with open(folder / file, "wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            stream.truncate(8 + len(text) + position)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": BLOCK_FP8}))
    return len(tensors), sum(nbytes for *_, nbytes in tensors)


def expanded(scales, shape, block=(128, 128)):
    return scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def dequantised(codes, scales, dtype=torch.bfloat16, block=(128, 128)):
    return (codes.float() * expanded(scales, codes.shape, block)).to(dtype)


def quantised(weight, powers_of_two=False):
    """transformers' formula, with short blocks padded by zeros."""
    rows, width = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -width % 128, 0, -rows % 128))
    largest = padded.view(len(padded) // 128, 128, -1, 128).abs().amax((1, 3))
    factors = torch.where(largest > 0, (1 / largest) * 448, 1.0)
    scales = 1 / factors
    if powers_of_two:
        scales = 2 ** scales.clamp(min=2.0**-126).log2().ceil()
        factors = 1 / scales
    return (weight.float() * expanded(factors, weight.shape)).clamp(-448, 448).to(FP8), scales


def dequantised_state(state, dtype=torch.bfloat16):
    return {
        name: dequantised(tensor, state[name + "_scale_inv"], dtype) if tensor.dtype == FP8 else tensor
        for name, tensor in state.items()
        if not name.endswith("_scale_inv")
    }


def random_state(config):
    """A block-FP8 model in which every block has another scale."""
    generator, state = torch.Generator().manual_seed(0), {}
    for name, (dtype, shape) in table(config).items():
        if not name.endswith("_scale_inv"):
            values = torch.randn(shape, generator=generator) * 0.06 + (len(shape) == 1) * 0.7
            if dtype == "F8_E4M3":
                state[name], state[name + "_scale_inv"] = quantised(values)
            else:
                state[name] = values.bfloat16() if dtype == "BF16" else values
    return state
