"""A model's settings: Megatron-LM's `args`, or the `model` section of Megatron-Bridge's run_config.yaml."""

from collections.abc import Mapping
from typing import Any

from reshard.containers.pickles import Call
from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.schema import Config
from reshard.layouts.trainers.fields import Fields, check_agreement
from reshard.storage.base import File
from reshard.storage.folder import read_text
from reshard.units import ceil_div

# Other releases' and Megatron-Bridge's names for a setting, and the one used here.
_SYNONYMS = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}
# Settings with the only value that any known family has, whatever its config says.
_NOT_COVERED = {
    "normalization": "RMSNorm",
    "apply_residual_connection_post_layernorm": False,
    "attention_output_gate": False,
    "qk_l2_norm": False,
    "softmax_type": "vanilla",
    "experimental_attention_variant": None,
    "no_rope_freq": None,
    "is_hybrid_model": False,
    "hybrid_override_pattern": None,
    "hybrid_layer_pattern": None,
    "heterogeneous_layers_config_path": None,
    "glu_linear_offset": 0,
    "activation_func_clamp_value": None,
    "moe_latent_size": None,
    "moe_apply_probs_on_input": False,
    "use_mup": False,
}
# The tokenizers whose size `vocab_size` gives, and how many tokens they may add to it.
_SIZED_TOKENIZERS = {"None": 0, "TikTokenizer": 0, "NullTokenizer": 1}


def _fields(values: Mapping[str, Any], origin: str) -> Fields:
    known = {key: value for key, value in values.items() if value is not None}
    return Fields({_SYNONYMS.get(key, key): value for key, value in known.items()} | known, origin)


def from_args(saved: Any, shown: str) -> Fields | None:
    """From the dict that Megatron-LM saves, which other trainers leave without `args`."""
    args = saved.get("args") if isinstance(saved, dict) else None
    values = args.state if isinstance(args, Call) else args
    if not isinstance(values, dict) or "num_layers" not in values:
        return None
    if not values.get("group_query_attention", True):
        values = values | {"num_query_groups": None}
    if values.get("use_rotary_position_embeddings"):
        values = values | {"position_embedding_type": "rope"}
    return _fields(values, f"the args in {shown}")


def from_run_config(file: File) -> Fields:
    """Its `_target_` values are import paths, which stay text."""
    import yaml

    try:
        values = yaml.safe_load(read_text(file))["model"]
        values = {**values.get("transformer", {}), **values}
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise InputError(f"{file.shown} is not a Megatron-Bridge run config with a model section: {error!r}") from None
    activation = values.get("activation_func")
    activation = activation.get("_target_") if isinstance(activation, dict) else activation
    as_args = {
        "swiglu": bool(values.get("gated_linear_unit")) and isinstance(activation, str) and activation.endswith("silu"),
        "untie_embeddings_and_output_weights": not values.get("share_embeddings_and_output_weights", True),
        "max_position_embeddings": values.get("max_position_embeddings") or values.get("seq_length"),
    }
    return _fields(values | as_args, file.shown)


def unusual(args: Fields, usual: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {args.get(key)}" for key, value in usual.items() if args.get(key, value) != value)


def refuse_variants(args: Fields) -> None:
    if variant := unusual(args, _NOT_COVERED):
        raise InputError(f"the megatron layout does not cover a model with {variant} ({args.origin})")


def true_vocabulary(args: Fields) -> int | None:
    """Most tokenizers ignore `vocab_size`, and then the checkpoint does not tell tokens from padding."""
    added = _SIZED_TOKENIZERS.get(str(args.get("tokenizer_type")))
    if added is None or args.get("vocab_size") is None:
        return None
    return args.size("vocab_size") + added + args.size("vocab_extra_ids", default=0, least=0)


def padded_vocabulary(args: Fields, vocab: int) -> int:
    multiple = args.size("make_vocab_size_divisible_by", default=128)
    multiple *= args.size("tensor_model_parallel_size", default=1)
    return ceil_div(vocab, multiple) * multiple


def check_against(model: Model, args: Fields) -> None:
    if args.get("position_embedding_type", "rope") not in ("rope", "yarn"):
        kind = args.get("position_embedding_type")
        raise InputError(f"the megatron layout covers only RoPE, not position_embedding_type = {kind} ({args.origin})")
    heads = args.size("num_attention_heads")
    counts = {"heads": heads, "kv_heads": args.size("num_query_groups", default=heads)}
    values: Config = {
        "rms_norm_eps": args.number("layernorm_epsilon", default=1e-5),
        "rope_theta": args.number("rotary_base", default=10000),
        "partial_rotary_factor": args.number("rotary_percent", default=1),
    }
    if args.get("swiglu", True) != (model.settings.get("hidden_act", "silu") == "silu"):
        values["hidden_act"] = "silu" if args.get("swiglu", True) else "another"
    if args.get("use_rope_scaling"):
        values["rope_scaling"] = "llama3"
    if args.get("num_experts"):
        values["num_experts_per_tok"] = args.get("moe_router_topk")
        if args.get("moe_router_score_function", "softmax") == "softmax":
            values["norm_topk_prob"] = not args.get("moe_router_pre_softmax")
    check_agreement(model, args.origin, counts, values)
