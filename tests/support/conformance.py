"""One tiny model of each family, plain enough for every layout that holds the family."""

import functools
import re

import torch

from reshard.families.registry import families
from reshard.families.schema import Settings
from tests.support import models

# What a layout must be told: by its name, or by its name and a family.
OPTIONS = {"picotron": {"set": {"lr": 3e-4}}, ("vllm", "gptj"): {"set": {"version": "0.30"}, "pp": 1}}

# A family with no entry below gets these sizes.
_DECODER = models.DECODER | {
    "vocab_size": 104,
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 12,
}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 20}
_DEEPSEEK = {key: value for key, value in _EXPERTS.items() if key != "head_dim"} | {
    "num_key_value_heads": 8,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 36,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 6,
    "v_head_dim": 10,
}
_GPT = {"vocab_size": 104, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 64}
_CONFIGS = {
    "llama": _DECODER | {"rope_theta": 5e5, "rms_norm_eps": 1e-3},
    "mistral": _DECODER | {"sliding_window": None, "tie_word_embeddings": True},
    "qwen2": _DECODER | {"tie_word_embeddings": True},
    "gpt2": _GPT | {"n_inner": 80},
    "gptj": _GPT | {"rotary_dim": 8},
    "gpt_neox": {key: value for key, value in _DECODER.items() if key not in ("num_key_value_heads", "head_dim")},
    "mixtral": _DECODER | {"num_local_experts": 4},
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 56},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "deepseek_moe": _EXPERTS | {"first_k_dense_replace": 1, "n_routed_experts": 4, "n_shared_experts": 2},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | {"index_n_heads": 3, "index_head_dim": 14, "index_topk": 5},
    "t5": {"vocab_size": 104, "d_model": 48, "d_kv": 10, "d_ff": 80, "num_layers": 2, "num_heads": 4},
    "bart": {"vocab_size": 104, "d_model": 48, "max_position_embeddings": 64}
    | {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in {"layers": 2, "attention_heads": 4, "ffn_dim": 80}.items()
    },
}


def has_experts(family):
    return any("experts" in key for key in _CONFIGS.get(family, ()))


def in_blocks(family):
    """The changes that put every seam between fused tensors on the edge of an FP8 block."""
    sizes = {"hidden_size": 256, "head_dim": 32, "intermediate_size": 384, "moe_intermediate_size": 128}
    return {key: size for key, size in sizes.items() if key in _CONFIGS.get(family, _DECODER)}


def in_transformers(family):
    import transformers

    return family in transformers.CONFIG_MAPPING


def _from_table(folder, name, config):
    """For a family that needs remote code, the names and shapes can only come from our own table."""
    family, generator = families()[name], torch.Generator().manual_seed(0)
    state = {
        family.name_of(slot): torch.randint(-64, 64, [axis.size for axis in axes], generator=generator) / 64
        for slot, axes in family.slots(Settings(config, family.defaults)).items()
    }
    return models.write(folder, state, config | {"model_type": name, "tie_word_embeddings": False})


def _auto(family):
    import transformers

    is_seq2seq = transformers.AutoConfig.for_model(family).is_encoder_decoder
    return "AutoModelForSeq2SeqLM" if is_seq2seq else "AutoModelForCausalLM"


def save(folder, family, **changes):
    """Values are multiples of 1/64, so that a layout's own arithmetic, such as dividing a bias by tp, is exact."""
    config = _CONFIGS.get(family, _DECODER) | changes
    if not in_transformers(family):
        return _from_table(folder, family, config)
    model = models.build(family, config, auto=_auto(family))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_((parameter * 64).round() / 64 + 0.0)
            if "embed_positions" in name:  # No position uses BART's first two rows, and trtllm omits them.
                parameter[:2] = 0
    model.save_pretrained(folder)
    return folder


@functools.cache
def logits(folder, family):
    model, tokens = models.load(folder, _auto(family)), torch.tensor([[1, 5, 99, 17, 42, 3, 64, 8]])
    with torch.no_grad():
        return model(tokens, **{"decoder_input_ids": tokens[:, 2:]} if model.config.is_encoder_decoder else {}).logits


def first_norm(folder):
    """The weight of a norm in layer 0."""
    pattern = re.compile(r"\b(layers|h|block)\.0\..*(norm|ln_\d)\.weight")
    return next(tensor for name, tensor in sorted(models.tensors(folder).items()) if pattern.search(name))
