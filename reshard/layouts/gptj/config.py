"""The config of a GPT-J whose files hold none, and what the 2021 code for it cannot express."""

from collections.abc import Mapping

from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.schema import Config, Settings
from reshard.layouts.source import Source
from reshard.layouts.tying import untied

_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_EPSILON = 1e-5
_END_OF_TEXT = 50256


def _from_training_config(config: Config, found: Mapping[str, int]) -> Config:
    """From the JSON file that mesh-transformer-jax trains with."""
    for key, only in (("norm", "layernorm"), ("pe", "rotary")):
        if config.get(key, only) != only:
            raise InputError(f"the config's {key} is {config[key]!r}; only {only!r} has a Hugging Face equivalent")
    settings = Settings(config, {})
    keys = {"vocab_size": "n_vocab", "n_embd": "d_model", "n_layer": "layers", "n_head": "n_heads"}
    sizes = {ours: settings.size(theirs, default=found.get(ours)) for ours, theirs in keys.items()}
    token = _END_OF_TEXT if sizes["vocab_size"] > _END_OF_TEXT else None
    return {
        "model_type": "gptj",
        "architectures": ["GPTJForCausalLM"],
        **sizes,
        "rotary_dim": settings.size("pe_rotary_dims", default=sizes["n_embd"] // sizes["n_head"]),
        "n_positions": settings.size("seq"),
        "activation_function": _TANH_GELUS[0],
        "layer_norm_epsilon": _EPSILON,
        "bos_token_id": token,
        "eos_token_id": token,
    }


def _as_training_config(config: Config) -> Config:
    """Before transformers had GPT-J, a fork ran it as a GPT-Neo with `jax` and `rotary` set."""
    keys = {"n_vocab": "vocab_size", "d_model": "hidden_size", "layers": "num_layers", "n_heads": "num_heads"}
    keys |= {"pe_rotary_dims": "rotary_dim", "seq": "max_position_embeddings"}
    return {ours: config.get(theirs) for ours, theirs in keys.items()}


def gptj_outline(source: Source, found: Mapping[str, int]) -> Model:
    """The model, with no tensors yet. `found` has the sizes that the files show, by their Hugging Face keys."""
    config = source.config()
    if not config:
        raise InputError(
            f"{source.folder} does not record the number of heads or of rotary dimensions; give the training "
            "config (n_heads, pe_rotary_dims, seq) or a Hugging Face config.json with --config"
        )
    if config.get("model_type") == "gpt_neo" and config.get("jax") and config.get("rotary"):
        config = _as_training_config(config)
    if "model_type" not in config and "n_head" not in config:
        config = _from_training_config(config, found)
    model = source.model(config)
    if model.family is None or model.family.name != "gptj":
        raise InputError(f"{source.folder} holds a GPT-J, but the config's model_type is {config.get('model_type')!r}")
    for key, axis in (("n_layer", "layers"), ("n_embd", "hidden"), ("vocab_size", "vocab")):
        if found.get(key, size := model.sizes[axis].count) != size:
            raise InputError(f"the config gives {key} as {size}, but the files in {source.folder} have {found[key]}")
    heads, rotary = model.sizes["heads"], model.settings.size("rotary_dim", default=model.sizes["heads"].unit)
    if heads.size != model.sizes["hidden"].size:
        raise InputError(f"the config's {heads.count} heads do not divide its width of {model.sizes['hidden'].size}")
    if rotary % 2 or rotary > heads.unit:
        raise InputError(f"the config's {rotary} rotary dimensions must be even, and at most a head's {heads.unit}")
    return untied(model)


def check_expressible(model: Model) -> None:
    """Refuses settings that mesh-transformer-jax's model code fixes."""
    settings, hidden, faults = model.settings, model.sizes["hidden"].size, []
    if model.sizes["ffn"].size != 4 * hidden:
        faults.append(f"n_inner is {model.sizes['ffn'].size}, not 4 x n_embd = {4 * hidden}")
    if settings.get("activation_function") not in _TANH_GELUS:
        faults.append(f"activation_function is {settings.get('activation_function')!r}, not {_TANH_GELUS[0]!r}")
    if settings.get("layer_norm_epsilon") != _EPSILON:
        faults.append(f"layer_norm_epsilon is {settings.get('layer_norm_epsilon')}, not {_EPSILON}")
    if faults:
        raise InputError(f"the mesh-jax layout cannot express this model: {'; '.join(faults)}")
