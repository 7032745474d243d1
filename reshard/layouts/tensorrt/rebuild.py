"""A Hugging Face config, and the parallel sizes, from TensorRT-LLM's `config.json`."""

from collections.abc import Mapping

from reshard.errors import InputError
from reshard.families.schema import Config, Settings
from reshard.families.tables.seq2seq import DECODER, ENCODER, STACKS
from reshard.layouts.base import Parallel
from reshard.layouts.tensorrt.configs import ARCHITECTURES, EXPERT_PARALLEL, RENORMALIZE, STRUCTURES, TOKEN_IDS
from reshard.layouts.tensorrt.described import UnrecordedError
from reshard.options import MAX_RANKS

# What TensorRT-LLM assumes where its config is silent.
_DEFAULTS = {"hidden_act": "gelu", "norm_epsilon": 1e-5, "rotary_base": 10000.0}


class Recorded(Settings):
    """One of TensorRT-LLM's configs. The keys in its sections are also known as `<section>_<key>`."""

    def __init__(self, config: Config) -> None:
        sections = {name: config.get(name) or {} for name in ("mapping", "quantization", "moe")}
        if broken := [name for name, section in sections.items() if not isinstance(section, dict)]:
            raise InputError(f"the config's {broken[0]} is not a JSON object")
        flat = {f"{name}_{key}": value for name, section in sections.items() for key, value in section.items()}
        super().__init__(config | flat, _DEFAULTS)

    def needed(self, key: str) -> int:
        if self.get(key) is None:
            raise UnrecordedError(f"the config does not record {key}; give the Hugging Face config with --config")
        return self.size(key)

    def parallel(self) -> Parallel:
        tp, pp = self.size("mapping_tp_size", default=1), self.size("mapping_pp_size", default=1)
        if (world := self.size("mapping_world_size", default=tp * pp)) != tp * pp or world > MAX_RANKS:
            raise InputError(f"the config's world_size of {world} is not tp_size x pp_size, or is above {MAX_RANKS:,}")
        if not self.get("moe_num_experts"):
            return Parallel(tp, pp)
        # Later versions write -1 for a size that follows from the other.
        moe_tp, ep = (self.size(f"mapping_moe_{kind}_size", default=-1, least=-1) for kind in ("tp", "ep"))
        if ep < 1:
            ep = tp // moe_tp if moe_tp > 0 else tp if self.get("moe_tp_mode") == EXPERT_PARALLEL else 1
        if not ep or tp % ep or (moe_tp > 0 and moe_tp * ep != tp):
            raise InputError(f"the config's moe_tp_size and moe_ep_size do not multiply to its tp_size of {tp}")
        return Parallel(tp, pp, ep)

    def embedding_axis(self) -> int | None:
        if not self.get("use_parallel_embedding"):
            return None
        if (axis := self.size("embedding_sharding_dim", default=0, least=0)) > 1:
            raise InputError(f"the config's embedding_sharding_dim is {axis}, not 0 or 1")
        return axis

    def head_size(self) -> int:
        return self.size("head_size", default=self.needed("hidden_size") // self.needed("num_attention_heads"))

    def ffn(self) -> int:
        return self.size("intermediate_size", "ffn_hidden_size", default=4 * self.needed("hidden_size"))


def _llama(family: str, recorded: Recorded) -> Config:
    same = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
    config: Config = {key: recorded.needed(key) for key in same}
    config |= {
        "num_key_value_heads": recorded.size("num_key_value_heads", default=config["num_attention_heads"]),
        "head_dim": recorded.head_size(),
        "intermediate_size": recorded.ffn(),
        "hidden_act": "silu" if recorded.get("hidden_act") == "swiglu" else recorded.get("hidden_act"),
        "rms_norm_eps": recorded.get("norm_epsilon"),
        "rope_theta": recorded.get("rotary_base"),
        "rope_scaling": recorded.get("rotary_scaling"),
    }
    if not isinstance(config["rope_scaling"], dict | None):
        raise InputError("the config's rotary_scaling is not a JSON object")
    if family == "llama":
        return config | {"attention_bias": bool(recorded.get("attn_bias")), "mlp_bias": bool(recorded.get("mlp_bias"))}
    if family == "mixtral":
        if recorded.get("moe_normalization_mode", RENORMALIZE) != RENORMALIZE:
            raise InputError("the config's MoE normalization_mode is not 1, so the model is not Mixtral")
        config["num_local_experts"] = recorded.needed("moe_num_experts")
        config["num_experts_per_tok"] = recorded.needed("moe_top_k")
    return config | {"sliding_window": None}


def _gptj(recorded: Recorded) -> Config:
    activation = recorded.get("hidden_act")
    return {
        "vocab_size": recorded.needed("vocab_size"),
        "n_embd": recorded.needed("hidden_size"),
        "n_layer": recorded.needed("num_hidden_layers"),
        "n_head": recorded.needed("num_attention_heads"),
        "n_inner": recorded.ffn(),
        "n_positions": recorded.needed("max_position_embeddings"),
        "rotary_dim": recorded.needed("rotary_dim"),
        "activation_function": "gelu_new" if activation == "gelu" else activation,
        "layer_norm_epsilon": recorded.get("norm_epsilon"),
    }


def t5_flags(activation: str, gated: bool, rescales: bool) -> Config:
    """Spelt so that transformers 4 and 5 read them alike."""
    kind = "gated-gelu" if gated and activation == "gelu_new" else "gated-" * gated + activation
    mlp = {"feed_forward_proj": kind, "dense_act_fn": activation, "is_gated_act": gated}
    return mlp | {"tie_word_embeddings": rescales, "scale_decoder_outputs": rescales}


def _t5(encoder: Recorded, decoder: Recorded) -> Config:
    gated, rescales = decoder.get("mlp_type") == 1, bool(decoder.get("rescale_before_lm_head"))
    return {
        "num_layers": encoder.needed("num_hidden_layers"),
        "num_decoder_layers": decoder.needed("num_hidden_layers"),
        "num_heads": decoder.needed("num_attention_heads"),
        "d_kv": decoder.head_size(),
        "d_ff": decoder.ffn(),
        "n_positions": decoder.size("max_position_embeddings", default=512),
        "relative_attention_num_buckets": decoder.needed("num_buckets"),
        "relative_attention_max_distance": decoder.needed("max_distance"),
        "layer_norm_epsilon": decoder.get("norm_epsilon"),
        "decoder_start_token_id": 0,
    } | t5_flags(str(decoder.get("hidden_act")), gated, rescales)


def _bart(stacks: Mapping[str, Recorded]) -> Config:
    config: Config = {
        "max_position_embeddings": stacks[DECODER].needed("max_position_embeddings"),
        "activation_function": stacks[DECODER].get("hidden_act"),
        "scale_embedding": bool(stacks[DECODER].get("has_embedding_scale")),
        "tie_word_embeddings": True,
    }
    for stack, recorded in stacks.items():
        config[f"{stack}_layers"] = recorded.needed("num_hidden_layers")
        config[f"{stack}_attention_heads"] = recorded.needed("num_attention_heads")
        config[f"{stack}_ffn_dim"] = recorded.ffn()
    return config


def _family(stacks: Mapping[str, Recorded]) -> str:
    if only := stacks.get(""):
        by_architecture = {name: family for family, name in ARCHITECTURES.items() if family not in STRUCTURES}
        if (family := by_architecture.get(name := str(only.get("architecture")))) is None:
            half = name in ("EncoderModel", "DecoderModel")
            way_out = "name the folder above it" if half else f"reshard reads {', '.join(by_architecture)}, T5 and BART"
            raise InputError(f"the checkpoint's architecture is {name}; {way_out}")
        return "mixtral" if only.get("moe_num_experts") else family
    if (family := str(stacks[DECODER].get("model_type"))) not in STRUCTURES:
        raise InputError(f"the checkpoint's model_type is {family}; with an encoder, reshard reads t5 and bart")
    for stack, recorded in stacks.items():
        for key, value in STRUCTURES[family].items():
            if recorded.get(key, value) != value:
                raise InputError(f"the {stack}'s {key} is {recorded.get(key)!r}, and that of {family} is {value!r}")
    return family


def hugging_face_config(stacks: Mapping[str, Recorded]) -> Config:
    family = _family(stacks)
    config: Config = {"architectures": [ARCHITECTURES[family]], "model_type": family}
    if tuple(stacks) != STACKS:
        tied = {"tie_word_embeddings": bool(stacks[""].get("share_embedding_table"))}
        return config | (_gptj(stacks[""]) if family == "gptj" else _llama(family, stacks[""])) | tied
    decoder = stacks[DECODER]
    config |= {"vocab_size": decoder.needed("vocab_size"), "d_model": decoder.needed("hidden_size")}
    config |= _t5(stacks[ENCODER], decoder) if family == "t5" else _bart(stacks)
    return config | {key: decoder.get(key) for key in TOKEN_IDS if decoder.get(key) is not None}
