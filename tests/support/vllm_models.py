"""Tiny models that vLLM can build on the CPU, plain and in block FP8."""

import re

import torch

from tests.support import models

# On the CPU, vLLM's experts need a hidden size that 32 divides.
_MOE = {"hidden_size": 96, "head_dim": 16}
_DEEPSEEK = models.DECODER | {
    "hidden_size": 96,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 20,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 36,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 6,
    "v_head_dim": 12,
}
CONFIGS = {
    **{name: models.CONFIGS[name] for name in ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3")},
    "gpt2": models.CONFIGS["gpt2"],
    "gpt_neox": models.CONFIGS["gpt_neox"] | {"hidden_size": 96},
    "qwen2_moe": models.CONFIGS["qwen2_moe"] | {"hidden_size": 96, "shared_expert_intermediate_size": 56},
    **{name: models.CONFIGS[name] | _MOE for name in ("mixtral", "qwen3_moe")},
    "gemma2": models.CONFIGS["gemma2"] | {"attn_logit_softcapping": None},
    "gptj": models.CONFIGS["gpt2"] | {"rotary_dim": 8},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK,
    "gpt_oss": models.DECODER | _MOE | {"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2},
}
# At tp 2, every cut falls between blocks of 128. kv_a_proj_with_mqa ends in a partial block, as DeepSeek's does.
_IN_BLOCKS = {
    "hidden_size": 384,
    "head_dim": 128,
    "intermediate_size": 768,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 512,
    "q_lora_rank": 256,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


def save(folder, family, dtype=torch.bfloat16, **changes):
    models.build(family, CONFIGS[family] | changes, dtype).save_pretrained(folder)
    return folder


def save_fp8(folder, family, scale_dtype=torch.float32, plain="$^", **changes):
    """Random codes and scales for each projection but those that match `plain`. The config excludes no module."""
    sizes = {key: value for key, value in _IN_BLOCKS.items() if CONFIGS[family].get(key)}
    save(
        folder,
        family,
        **sizes | ({} if "head_dim" in sizes or "deepseek" in family else {"hidden_size": 512}) | changes,
    )
    state, generator = models.tensors(folder), torch.Generator().manual_seed(0)
    for name in [
        name for name in state if re.search(r"(_proj\w*|\.w\d)\.weight$", name) and not re.search(plain, name)
    ]:
        grid = [-(-size // 128) for size in state[name].shape]
        state[name] = state[name].to(torch.float8_e4m3fn)
        state[name + "_scale_inv"] = torch.rand(grid, generator=generator).to(scale_dtype)
    quantisation = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return models.write(folder, state, models.config_of(folder) | {"quantization_config": quantisation})
