"""TensorRT-LLM's `config.json`, from a Hugging Face config."""

from reshard.errors import InputError
from reshard.families.config import rope_of, text_config
from reshard.families.model import Model
from reshard.families.schema import Config
from reshard.families.tables.seq2seq import ENCODER, t5_activation, t5_is_gated, t5_rescales
from reshard.layouts.base import Parallel
from reshard.layouts.tensorrt.tables import stacks_of
from reshard.tensors.dtypes import DType

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "gptj": "GPTJForCausalLM",
    "t5": "T5ForConditionalGeneration",
    "bart": "BartForConditionalGeneration",
}
TOKEN_IDS = ("decoder_start_token_id", "eos_token_id", "bos_token_id", "pad_token_id")
# The values of TensorRT-LLM's `MoeConfig` enums.
EXPERT_PARALLEL, TENSOR_PARALLEL, RENORMALIZE = 1, 2, 1

_PARTS = ("position_embedding", "embedding_layernorm", "attention_qkvo_bias", "mlp_bias")
# What makes an `EncoderModel` or a `DecoderModel` one family and not another. mBART, for one, differs from BART here.
STRUCTURES: dict[str, Config] = {
    "t5": {
        "position_embedding_type": "relative",
        "relative_attention": True,
        "layernorm_type": 1,
        "layernorm_position": 0,
        "has_model_final_layernorm": True,
        "has_embedding_scale": False,
        **{f"has_{part}": False for part in _PARTS},
    },
    "bart": {
        "position_embedding_type": "learned_absolute",
        "relative_attention": False,
        "layernorm_type": 0,
        "layernorm_position": 1,
        "has_model_final_layernorm": False,
        **{f"has_{part}": True for part in _PARTS},
    },
}


def t5_q_scaling(model: Model) -> float:
    """The engine divides scores by `q_scaling * sqrt(head size)`, and T5 does not scale them."""
    return float(model.sizes["heads"].unit ** -0.5)


def _rotary_scaling(model: Model, early: bool) -> Config | None:
    if not (scaling := model.rope_scaling):
        return None
    kind = scaling["rope_type"]
    if kind in ("linear", "dynamic"):
        return {"type": kind, "factor": scaling.get("factor")}
    if early:
        raise InputError(f"early TensorRT-LLM has no {kind} RoPE scaling; leave out --set names=early")
    return rope_of(text_config(model.config))[1]  # As the config spells it.


def _llama(model: Model, parallel: Parallel, early: bool) -> Config:
    settings = model.settings
    config = {
        "num_key_value_heads": model.sizes["kv_heads"].count,
        "max_position_embeddings": settings.size("max_position_embeddings", default=131072),
        "hidden_act": settings.get("hidden_act", "silu"),
        "norm_epsilon": settings.get("rms_norm_eps"),
        "position_embedding_type": "rope_gpt_neox",
        "rotary_base": settings.get("rope_theta"),
        "rotary_scaling": _rotary_scaling(model, early),
        "attn_bias": any(slot[:2] == ("attn.q", "bias") for slot in model.axes),
        "mlp_bias": any(slot[:2] == ("mlp.up", "bias") for slot in model.axes),
    }
    moe: Config = {"num_experts": 0, "top_k": 0, "normalization_mode": None}
    if experts := model.sizes.get("experts"):
        if config["hidden_act"] not in ("silu", "swish"):
            raise InputError(f"TensorRT-LLM's Mixtral experts use silu, and this model's use {config['hidden_act']}")
        config["hidden_act"] = "swiglu"
        top_k = settings.size("num_experts_per_tok")
        moe = {"num_experts": experts.count, "top_k": top_k, "normalization_mode": RENORMALIZE}
    if not early:
        return config | ({"moe": moe} if experts else {})
    if parallel.ep not in (1, parallel.tp):
        raise InputError(f"early TensorRT-LLM takes --ep 1 or --ep {parallel.tp}; or leave out --set names=early")
    moe["tp_mode"] = EXPERT_PARALLEL if parallel.ep > 1 else TENSOR_PARALLEL
    return config | {f"moe_{key}": value for key, value in moe.items()} | {"disable_weight_only_quant_plugin": False}


def _gptj(model: Model) -> Config:
    settings = model.settings
    activation = settings.get("activation_function")
    return {
        "num_key_value_heads": model.sizes["heads"].count,
        "max_position_embeddings": settings.size("n_positions", "max_position_embeddings", default=2048),
        "hidden_act": "gelu" if activation == "gelu_new" else activation,
        "norm_epsilon": settings.get("layer_norm_epsilon"),
        "position_embedding_type": "rope_gptj",
        "rotary_dim": settings.size("rotary_dim", default=model.sizes["heads"].unit),
    }


def _t5(model: Model) -> Config:
    settings = model.settings
    return {
        "max_position_embeddings": settings.size("n_positions", default=512),
        "hidden_act": t5_activation(settings),
        "gated_act": t5_is_gated(settings),
        "mlp_type": int(t5_is_gated(settings)),
        "norm_epsilon": settings.get("layer_norm_epsilon"),
        "q_scaling": t5_q_scaling(model),
        "num_buckets": model.sizes["buckets"].count,
        "max_distance": settings.size("relative_attention_max_distance"),
    }


def _bart(model: Model) -> Config:
    return {
        "max_position_embeddings": model.settings.size("max_position_embeddings"),
        "hidden_act": model.settings.get("activation_function"),
        "gated_act": False,
        "mlp_type": 0,
        "norm_epsilon": 1e-5,
        "q_scaling": 1.0,
        "num_buckets": 0,
        "max_distance": 0,
        "has_embedding_scale": bool(model.settings.get("scale_embedding")),
    }


def _sizes(model: Model, stack: str) -> Config:
    layers, heads, ffn = (model.sizes.get(f"{stack}_{key}") or model.sizes[key] for key in ("layers", "heads", "ffn"))
    return {
        "vocab_size": model.sizes["vocab"].count,
        "hidden_size": model.sizes["hidden"].count,
        "num_hidden_layers": layers.count,
        "num_attention_heads": heads.count,
        "head_size": heads.unit,
        "intermediate_size": ffn.count,
    }


def _stack(model: Model, family: str, stack: str, early: bool) -> Config:
    config = {"architecture": f"{stack.title()}Model", "model_type": family, **_sizes(model, stack)}
    config |= STRUCTURES[family] | (_t5(model) if family == "t5" else _bart(model))
    if early:
        config |= {"ffn_hidden_size": config.pop("intermediate_size"), "use_prompt_tuning": False}
    if stack == ENCODER:
        return config | {"num_key_value_heads": config["num_attention_heads"]}
    encoder = _sizes(model, ENCODER)
    config |= {
        "rescale_before_lm_head": family == "t5" and t5_rescales(model.settings),
        "encoder_hidden_size": encoder["hidden_size"],
        "encoder_num_heads": encoder["num_attention_heads"],
        "encoder_head_size": encoder["head_size"],
    }
    if early:
        return config | {"skip_cross_qkv": False}
    tokens = {key: model.settings.get(key) for key in TOKEN_IDS}
    return config | {"skip_cross_kv": False, "use_implicit_relative_attention": False} | tokens


def stack_configs(model: Model, dtype: DType, parallel: Parallel, early: bool) -> dict[str, Config]:
    """The config of each stack's folder."""
    family = model.need_family("a TensorRT-LLM config").name
    mapping = {"world_size": parallel.tp * parallel.pp, "tp_size": parallel.tp, "pp_size": parallel.pp}
    if "experts" in model.sizes and not early:
        mapping |= {"moe_tp_size": parallel.tp // parallel.ep, "moe_ep_size": parallel.ep}
    common = {
        "dtype": dtype.torch_name,
        "logits_dtype": "float32",
        "mapping": mapping,
        "quantization": {"quant_algo": None, "kv_cache_quant_algo": None},
        "use_parallel_embedding": False,
        "embedding_sharding_dim": 0,
        **({"share_embedding_table": False} if early else {}),
    }
    if family in STRUCTURES:
        return {stack: _stack(model, family, stack, early) | common for stack in stacks_of(model)}
    own = _gptj(model) if family == "gptj" else _llama(model, parallel, early)
    return {"": {"architecture": ARCHITECTURES[family]} | _sizes(model, "") | own | common}
