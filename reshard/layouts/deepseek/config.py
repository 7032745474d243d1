"""The config of DeepSeek's own inference code, to and from a Hugging Face one."""

from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.quantisation import quantisation_of, with_block_fp8
from reshard.families.schema import Config, Settings
from reshard.families.tables.deepseek import is_sparse

# Each key that means the same on both sides: its Hugging Face name, and what the inference code assumes without it.
_KEYS: dict[str, tuple[str, object]] = {
    "vocab_size": ("vocab_size", 102400),
    "dim": ("hidden_size", 2048),
    "inter_dim": ("intermediate_size", 10944),
    "moe_inter_dim": ("moe_intermediate_size", 1408),
    "n_layers": ("num_hidden_layers", 27),
    "n_dense_layers": ("first_k_dense_replace", 1),
    "n_heads": ("num_attention_heads", 16),
    "n_routed_experts": ("n_routed_experts", 64),
    "n_shared_experts": ("n_shared_experts", 2),
    "n_activated_experts": ("num_experts_per_tok", 6),
    "n_expert_groups": ("n_group", 1),
    "n_limited_groups": ("topk_group", 1),
    "score_func": ("scoring_func", "softmax"),
    "route_scale": ("routed_scaling_factor", 1.0),
    "q_lora_rank": ("q_lora_rank", 0),
    "kv_lora_rank": ("kv_lora_rank", 512),
    "qk_nope_head_dim": ("qk_nope_head_dim", 128),
    "qk_rope_head_dim": ("qk_rope_head_dim", 64),
    "v_head_dim": ("v_head_dim", 128),
    "rope_theta": ("rope_theta", 10000.0),
}
_INDEXER_KEYS = ("index_n_heads", "index_head_dim", "index_topk")
_YARN_KEYS: dict[str, tuple[str, float]] = {
    "original_seq_len": ("original_max_position_embeddings", 4096),
    "rope_factor": ("factor", 40),
    "beta_fast": ("beta_fast", 32),
    "beta_slow": ("beta_slow", 1),
    "mscale": ("mscale_all_dim", 1.0),
}
# The inference code sizes its caches by `max_seq_len`, and uses YaRN exactly when that is above `original_seq_len`.
_MAX_SEQ_LEN = 16384
_EPSILON = 1e-6
_WIDTH_WITH_ROUTER_BIAS = 7168


def is_inference_config(config: Config) -> bool:
    return "model_type" not in config and "dim" in config


def from_inference_config(config: Config, has_router_bias: bool, has_indexer: bool) -> Config:
    plain: Config = {theirs: config.get(key, default) for key, (theirs, default) in _KEYS.items()}
    yarn = {theirs: config.get(key, default) for key, (theirs, default) in _YARN_KEYS.items()}
    length = config.get("max_seq_len", _MAX_SEQ_LEN)
    if not all(isinstance(value, int | float) for value in (length, *yarn.values())):
        raise InputError(f"the inference config's max_seq_len, {', '.join(_YARN_KEYS)} must be numbers")
    original = yarn["original_max_position_embeddings"]
    version = "32" if has_indexer else "3" if has_router_bias else "2"
    grouping = "greedy" if plain["n_group"] == 1 else "group_limited_greedy"
    hf = {"architectures": [f"DeepseekV{version}ForCausalLM"], "model_type": f"deepseek_v{version}"} | plain
    hf |= {key: config[key] for key in _INDEXER_KEYS if key in config} | {
        "q_lora_rank": plain["q_lora_rank"] or None,
        "num_key_value_heads": plain["num_attention_heads"],
        "num_nextn_predict_layers": 0,
        "topk_method": "noaux_tc" if has_router_bias else grouping,
        "norm_topk_prob": plain["scoring_func"] == "sigmoid",
        "max_position_embeddings": int(original * yarn["factor"]) if length > original else length,
        "rope_scaling": {"type": "yarn", **yarn, "mscale": yarn["mscale_all_dim"]} if length > original else None,
        "rms_norm_eps": _EPSILON,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    }
    return with_block_fp8(hf, config.get("scale_fmt") == "ue8m0") if config.get("dtype") == "fp8" else hf


def _rope(model: Model, faults: list[str]) -> Config:
    scaling = model.rope_scaling
    longest = model.settings.size("max_position_embeddings", default=_MAX_SEQ_LEN)
    if not scaling:
        return dict.fromkeys(("max_seq_len", "original_seq_len"), min(longest, _MAX_SEQ_LEN))
    if (kind := scaling["rope_type"]) != "yarn":
        faults.append(f"RoPE scaling of the type {kind!r}")
        return {}
    if not scaling.get("mscale") or scaling["mscale"] != scaling.get("mscale_all_dim"):
        faults.append("YaRN without equal mscale and mscale_all_dim")
    yarn = {key: scaling.get(theirs) or default for key, (theirs, default) in _YARN_KEYS.items()}
    original = Settings(scaling, {}).size("original_max_position_embeddings", default=longest)
    yarn["original_seq_len"] = original
    return yarn if original < _MAX_SEQ_LEN else yarn | {"max_seq_len": max(longest, original + 1)}


def to_inference_config(model: Model, is_fp8: bool) -> Config:
    """Refuses a model that the inference code would run as another."""
    settings, roles = model.settings, {slot.role for slot in model.tensors}
    config = {key: settings.get(theirs, default) for key, (theirs, default) in _KEYS.items()}
    sparse = [is_sparse(settings, layer) for layer in range(model.sizes["layers"].count)]
    config |= {"n_dense_layers": sparse.count(False), "n_shared_experts": settings.get("n_shared_experts", 0)}
    config |= {"n_expert_groups": 1, "n_limited_groups": 1} if settings.get("topk_method") == "greedy" else {}
    config |= {key: settings.get(key) for key in _INDEXER_KEYS if "indexer.k" in roles}
    lacking = {
        "dense layers after one with experts": sparse != sorted(sparse),
        "no shared experts": not config["n_shared_experts"],
        "this pairing of norm_topk_prob and scoring_func": (
            bool(settings.get("norm_topk_prob")) != (config["score_func"] == "sigmoid")
        ),
        "rope_interleave false": not settings.get("rope_interleave", True),
        f"the activation {settings.get('hidden_act')}": settings.get("hidden_act") != "silu",
    }
    faults = [fault for fault, holds in lacking.items() if holds]
    config |= _rope(model, faults) | {"dtype": "fp8" if is_fp8 else "bf16"}
    if faults:
        raise InputError(
            f"DeepSeek's inference code cannot run a model with {', or with '.join(faults)}; "
            "--set inference_config=no writes the rank files without its config"
        )
    if settings.get("rms_norm_eps") != _EPSILON:
        model.findings.note(
            f"DeepSeek's model.py fixes RMSNorm's eps at 1e-6; set it to {settings.get('rms_norm_eps')}"
        )
    if ("router_bias" in roles) != (config["dim"] == _WIDTH_WITH_ROUTER_BIAS):
        model.findings.note("DeepSeek's model.py has a router bias exactly when dim is 7168; edit its Gate to match")
    return config | ({"scale_fmt": "ue8m0"} if quantisation_of(model.config).get("scale_fmt") == "ue8m0" else {})
