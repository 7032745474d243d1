"""The architectures that upcycling writes: which one a recipe gets, and its config."""

from collections.abc import Callable
from typing import NamedTuple

from reshard.errors import InputError, suggestion
from reshard.families.model import Model
from reshard.families.schema import Config, Family
from reshard.families.tables.moe import DEEPSEEK_MOE, MIXTRAL, QWEN2_MOE, QWEN3_MOE
from reshard.transforms.upcycle.recipe import Recipe

_DEEPSEEK_CODE = "deepseek-ai/deepseek-moe-16b-base--"
# What describes the dense model's class or its attention window. Each architecture says these in its own way.
_REPLACED = ("auto_map", "_name_or_path", "layer_types", "use_sliding_window", "sliding_window", "max_window_layers")
_ROUTER_TRAINING = {"router_aux_loss_coef": 0.001, "output_router_logits": False}


def _window(base: Model) -> int | None:
    """The attention window of every layer. No mixture's config can give it to only some, in both transformers."""
    assert base.family is not None
    settings, layers = base.settings, base.sizes["layers"].count
    if base.family.name == "mistral":
        window: int | None = settings.get("sliding_window")
        return window
    window = settings.values.get("sliding_window", 4096)
    if base.family.name == "llama" or not (settings.get("use_sliding_window") and window):
        return None
    first, kinds = settings.get("max_window_layers", 28), settings.get("layer_types")
    sliding = {kind == "sliding_attention" for kind in kinds} if kinds else {n >= first for n in range(layers)}
    if len(sliding) > 1:
        raise InputError(
            "base_model has a sliding window in only some layers, which a mixture's config cannot say; "
            "--config can give a config with use_sliding_window false"
        )
    return window if sliding.pop() else None


def _mixtral(base: Model, recipe: Recipe) -> Config:
    experts = {"num_local_experts": len(recipe.experts), "router_jitter_noise": 0.0}
    return experts | _ROUTER_TRAINING | {"sliding_window": _window(base)}


def _qwen3(base: Model, recipe: Recipe) -> Config:
    window = _window(base)
    return _ROUTER_TRAINING | {
        "num_experts": len(recipe.experts),
        "moe_intermediate_size": base.sizes["ffn"].count,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "use_sliding_window": bool(window),
        "sliding_window": window,
    }


def _qwen2(base: Model, recipe: Recipe) -> Config:
    config, layers = _qwen3(base, recipe), base.sizes["layers"].count
    if base.sizes["heads"].size != base.sizes["hidden"].size:
        base.findings.note("this Qwen MoE needs transformers 5: version 4 has no head_dim for it, and will not load it")
    return config | {
        "shared_expert_intermediate_size": base.sizes["ffn"].count,
        "qkv_bias": True,
        # transformers 4 reads the first of these, and 5 the second.
        "max_window_layers": 0 if config["sliding_window"] else layers,
        "layer_types": ["sliding_attention" if config["sliding_window"] else "full_attention"] * layers,
    }


def _deepseek(base: Model, recipe: Recipe) -> Config:
    window, scaling = _window(base), base.rope_scaling
    kind = scaling.get("rope_type")
    lacks = {
        "a sliding window": window and window < base.settings.size("max_position_embeddings"),
        "a head_dim other than hidden_size / heads": base.sizes["heads"].size != base.sizes["hidden"].size,
        f"{kind} RoPE scaling": kind not in (None, "linear", "dynamic"),
    }
    if lacking := [what for what, found in lacks.items() if found]:
        raise InputError(
            f"base_model has {' and '.join(lacking)}, which DeepSeek MoE cannot express; choose another architecture"
        )
    return {
        "n_routed_experts": len(recipe.experts),
        "n_shared_experts": len(recipe.shared_experts) or None,
        "moe_intermediate_size": base.sizes["ffn"].count,
        "first_k_dense_replace": 0,
        "moe_layer_freq": 1,
        "scoring_func": "softmax",
        "norm_topk_prob": True,
        "rope_scaling": {"type": kind, "factor": scaling["factor"]} if scaling else None,
        "auto_map": {
            "AutoConfig": _DEEPSEEK_CODE + "configuration_deepseek.DeepseekConfig",
            "AutoModel": _DEEPSEEK_CODE + "modeling_deepseek.DeepseekModel",
            "AutoModelForCausalLM": _DEEPSEEK_CODE + "modeling_deepseek.DeepseekForCausalLM",
        },
    }


class Architecture(NamedTuple):
    name: str
    model_type: str
    class_name: str
    family: Family
    # The families of dense model that it can be made from, and how many shared experts it may have.
    sources: tuple[str, ...]
    shared: tuple[int, ...]
    own_keys: Callable[[Model, Recipe], Config]

    @property
    def gates_shared(self) -> bool:
        return any(row.role == "shared_gate" for row in self.family.rows)

    def objection(self, source: str, recipe: Recipe) -> str | None:
        if source not in self.sources:
            return f"is made from {' or '.join(self.sources)} models, not {source}"
        if len(recipe.shared_experts) not in self.shared:
            return "has no shared_experts" if recipe.shared_experts else "needs one entry under shared_experts"
        for expert in recipe.shared_experts:
            if self.gates_shared and recipe.prompted and not expert.positive_prompts:
                return "needs positive_prompts for its shared expert"
            if not self.gates_shared and (expert.positive_prompts or expert.negative_prompts):
                return "takes no prompts for its shared expert"
        return None

    def config(self, base: Model, recipe: Recipe) -> Config:
        """Every value that the base left to its class is written out, since the new class has other defaults."""
        assert base.family is not None
        token_ids = (1, 2) if base.family.name in ("llama", "mistral") else (None, None)
        assumed = dict(zip(("bos_token_id", "eos_token_id"), token_ids)) | {"tie_word_embeddings": False}
        config = {key: value for key, value in (assumed | base.settings.values).items() if key not in _REPLACED}
        config |= {"num_key_value_heads": base.sizes["kv_heads"].count, "head_dim": base.sizes["head_dim"].count}
        config |= {"model_type": self.model_type, "architectures": [self.class_name]}
        return config | {"num_experts_per_tok": recipe.experts_per_token} | self.own_keys(base, recipe)


_LLAMAS = ("llama", "mistral")
# In the order of preference.
ARCHITECTURES = (
    Architecture("Mixtral", "mixtral", "MixtralForCausalLM", MIXTRAL, _LLAMAS, (0,), _mixtral),
    Architecture("DeepSeek MoE", "deepseek", "DeepseekForCausalLM", DEEPSEEK_MOE, _LLAMAS, (0, 1), _deepseek),
    Architecture("Qwen MoE", "qwen2_moe", "Qwen2MoeForCausalLM", QWEN2_MOE, ("qwen2", *_LLAMAS), (1,), _qwen2),
    Architecture("Qwen3 MoE", "qwen3_moe", "Qwen3MoeForCausalLM", QWEN3_MOE, ("qwen3",), (0,), _qwen3),
)


def choose_architecture(source: str, recipe: Recipe) -> Architecture:
    """The first that fits, of those whose name or model type begins with the recipe's `architecture`."""
    start = (recipe.architecture or "").lower()
    named = [a for a in ARCHITECTURES if a.name.lower().startswith(start) or a.model_type.startswith(start)]
    if not named:
        names = [architecture.name.lower() for architecture in ARCHITECTURES]
        raise InputError(f"unknown architecture {recipe.architecture!r}{suggestion(start, names)}")
    objections = []
    for architecture in named:
        if (objection := architecture.objection(source, recipe)) is None:
            return architecture
        objections.append(f"\n  {architecture.name} {objection}")
    raise InputError(f"no output architecture fits this config:{''.join(objections)}")
