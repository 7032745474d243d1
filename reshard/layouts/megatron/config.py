"""A Hugging Face config from Megatron's settings, for a checkpoint that comes with none."""

from reshard.errors import InputError
from reshard.families.schema import Config
from reshard.layouts.megatron.settings import unusual
from reshard.layouts.trainers.fields import Fields, llama3_scaling

# Settings for which the config has to come from the user.
_NOT_TRANSLATED = {"swiglu": True, "position_embedding_type": "rope", "rotary_percent": 1, "window_size": None}
_ARCHITECTURES = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "mixtral": "Mixtral",
    "qwen2_moe": "Qwen2Moe",
    "qwen3_moe": "Qwen3Moe",
    "deepseek_v3": "DeepseekV3",
}


def _untranslatable(args: Fields, what: str) -> InputError:
    return InputError(
        f"reshard makes no Hugging Face config for a model with {what} ({args.origin}); give one with --config"
    )


def _sparse_layers(args: Fields) -> list[bool]:
    layers, pattern = args.size("num_layers"), args.get("moe_layer_freq", 1)
    if not isinstance(pattern, list):
        step = args.size("moe_layer_freq", default=1)
        return [layer % step == 0 for layer in range(min(layers, 1 << 16))]
    if len(pattern) != layers:
        raise InputError(f"moe_layer_freq lists {len(pattern)} layers and not {layers} ({args.origin})")
    return list(map(bool, pattern))


def _attention(args: Fields) -> Config:
    heads = args.size("num_attention_heads")
    scaling = None
    if args.get("use_rope_scaling"):
        scaling = llama3_scaling(args.number("rope_scaling_factor", default=8))
    if (factor := args.number("rotary_seq_len_interpolation_factor", default=1)) != 1:
        if scaling:
            raise _untranslatable(args, "two kinds of RoPE scaling")
        scaling = {"rope_type": "linear", "factor": factor}
    return {
        "num_key_value_heads": args.size("num_query_groups", default=heads),
        "head_dim": args.size("kv_channels", default=args.size("hidden_size") // heads),
        "rope_scaling": scaling,
    }


def _dense(args: Fields) -> Config:
    biased = bool(args.get("add_bias_linear"))
    if args.get("qk_layernorm"):
        return {"model_type": "qwen3", "attention_bias": False}
    if args.get("add_qkv_bias") and not biased:
        return {"model_type": "qwen2"}
    return {"model_type": "llama", "attention_bias": biased, "mlp_bias": biased}


def _softmax_experts(args: Fields) -> Config:
    """Softmax over the chosen experts, Megatron's default, equals softmax over all and then normalising."""
    usual = {"moe_router_score_function": "softmax", "moe_router_group_topk": None, "moe_router_topk_scaling_factor": 1}
    if variant := unusual(args, usual):
        raise _untranslatable(args, variant)
    experts, width = args.size("num_experts"), args.size("moe_ffn_hidden_size", "ffn_hidden_size")
    dense = [layer for layer, sparse in enumerate(_sparse_layers(args)) if not sparse]
    normalised = not args.get("moe_router_pre_softmax")
    routing = {"num_experts_per_tok": args.size("moe_router_topk", default=2)}
    qwen = routing | {
        "num_experts": experts,
        "moe_intermediate_size": width,
        "norm_topk_prob": normalised,
        "decoder_sparse_step": 1,
        "mlp_only_layers": dense,
    }
    if args.get("qk_layernorm"):
        return qwen | {"model_type": "qwen3_moe", "attention_bias": False}
    if shared := args.get("moe_shared_expert_intermediate_size"):
        biased = bool(args.get("add_qkv_bias"))
        return qwen | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": shared, "qkv_bias": biased}
    if dense or not normalised:
        raise _untranslatable(args, "Mixtral's attention, and dense layers or moe_router_pre_softmax")
    return routing | {"model_type": "mixtral", "num_local_experts": experts, "intermediate_size": width}


def _latent_rope(args: Fields) -> Config | None:
    factor = args.number("rotary_scaling_factor", default=40)
    mscale, all_dim = args.number("mscale", default=1), args.number("mscale_all_dim", default=0)
    if factor == 1 or (args.get("rope_type") == "rope" and not all_dim):
        return None
    # transformers ignores mscale unless mscale_all_dim is set, and both unless the scaling is YaRN.
    if args.get("rope_type", "yarn") != "yarn" or not mscale or (mscale != 1 and not all_dim):
        raise _untranslatable(args, f"mscale = {mscale}, mscale_all_dim = {all_dim}")
    return {
        "type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": args.size("original_max_position_embeddings", default=4096),
        "beta_fast": args.number("beta_fast", default=32),
        "beta_slow": args.number("beta_slow", default=1),
        "mscale": mscale,
        "mscale_all_dim": all_dim,
    }


def _deepseek(args: Fields) -> Config:
    if not (args.get("moe_router_enable_expert_bias") and args.get("moe_router_score_function") == "sigmoid"):
        raise _untranslatable(args, "latent attention and another router than DeepSeek-V3's")
    sparse, width = _sparse_layers(args), args.size("moe_ffn_hidden_size", "ffn_hidden_size")
    chosen, groups = args.size("moe_router_topk"), args.size("moe_router_group_topk", default=1)
    all_groups = args.size("moe_router_num_groups", default=1) if args.get("moe_router_group_topk") else 1
    if sparse != sorted(sparse):
        raise _untranslatable(args, "dense layers after the first experts")
    # Megatron ranks a group by its best topk / group_topk experts, and transformers always by its best 2.
    if groups < all_groups and chosen // groups != 2:
        raise _untranslatable(args, f"moe_router_topk = {chosen} over moe_router_group_topk = {groups}")
    return {
        "model_type": "deepseek_v3",
        "num_key_value_heads": args.size("num_attention_heads"),
        "q_lora_rank": args.get("q_lora_rank"),
        "kv_lora_rank": args.size("kv_lora_rank"),
        "qk_nope_head_dim": args.size("qk_head_dim"),
        "qk_rope_head_dim": args.size("qk_pos_emb_head_dim"),
        "v_head_dim": args.size("v_head_dim"),
        "rope_scaling": _latent_rope(args),
        "first_k_dense_replace": sparse.count(False),
        "moe_intermediate_size": width,
        "n_routed_experts": args.size("num_experts"),
        "n_shared_experts": args.size("moe_shared_expert_intermediate_size", default=0, least=0) // width,
        "num_experts_per_tok": chosen,
        "n_group": all_groups,
        "topk_group": groups,
        "norm_topk_prob": chosen > 1,
        "routed_scaling_factor": args.number("moe_router_topk_scaling_factor", default=1),
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "num_nextn_predict_layers": 0,
    }


def to_config(args: Fields, vocab: int) -> Config:
    """Of the family that the settings spell out. Megatron records no token ids."""
    if variant := unusual(args, _NOT_TRANSLATED):
        raise _untranslatable(args, variant)
    if args.get("multi_latent_attention"):
        specific = _deepseek(args)
    else:
        specific = _attention(args) | (_softmax_experts(args) if args.get("num_experts") else _dense(args))
    return {
        "architectures": [_ARCHITECTURES[specific["model_type"]] + "ForCausalLM"],
        "vocab_size": vocab,
        "hidden_size": args.size("hidden_size"),
        "intermediate_size": args.size("ffn_hidden_size"),
        "num_hidden_layers": args.size("num_layers"),
        "num_attention_heads": args.size("num_attention_heads"),
        "hidden_act": "silu",
        "max_position_embeddings": args.size("max_position_embeddings", "seq_length"),
        "rms_norm_eps": args.number("layernorm_epsilon", default=1e-5),
        "rope_theta": args.number("rotary_base", default=10000),
        "tie_word_embeddings": not args.get("untie_embeddings_and_output_weights"),
    } | specific
