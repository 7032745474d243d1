"""A config's `quantization_config`: what it says, and keeping it true."""

from collections.abc import Sequence

from reshard.errors import InputError
from reshard.families.config import text_config
from reshard.families.schema import Config
from reshard.tensors.boxes import Shape
from reshard.tensors.quantised import BLOCK, WHOLE

PER_TENSOR, PER_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)

# Side files in which some quantisers describe the weights, in place of the config or beside it.
QUANTISATION_FILES = ("quantize_config.json", "hf_quant_config.json")
# The second is what early compressed-tensors checkpoints call it.
_KEYS = ("quantization_config", "compression_config")


def quantisation_of(config: Config) -> Config:
    """Empty for a plain model."""
    found: object = next((home[key] for home in (config, text_config(config)) for key in _KEYS if home.get(key)), {})
    return found if isinstance(found, dict) else {"quant_method": "an unknown method"}


def _block(value: object) -> Shape:
    edges = [int(edge) for edge in value.split("x") if edge.isdecimal()] if isinstance(value, str) else value
    if not (isinstance(edges, list) and len(edges) == 2 and all(type(edge) is int and edge > 0 for edge in edges)):
        raise InputError(f"the config gives the FP8 block as {value!r}, not as two sizes such as [128, 128]")
    return tuple(edges)


def _compressed_blocks(quantisation: Config) -> list[Shape] | None:
    groups = quantisation.get("config_groups")
    is_unpacked = quantisation.get("format") in ("float-quantized", "naive-quantized")
    if not (is_unpacked and isinstance(groups, dict) and groups) or quantisation.get("transform_config"):
        return None
    blocks: list[Shape] = []
    for group in groups.values():
        weights = group.get("weights") if isinstance(group, dict) else None
        if not isinstance(weights, dict) or (weights.get("type"), weights.get("num_bits")) != ("float", 8):
            return None
        if (strategy := weights.get("strategy")) == "block":
            blocks.append(_block(weights.get("block_structure")))
        elif strategy in ("tensor", "channel"):
            blocks.append(PER_TENSOR if strategy == "tensor" else PER_CHANNEL)
        else:
            return None
    return blocks


def fp8_blocks(config: Config) -> list[Shape] | None:
    """The blocks that one scale may cover, by the config. None if it is quantised in some other way than FP8."""
    quantisation = quantisation_of(config)
    if not quantisation:
        return [BLOCK, PER_TENSOR, PER_CHANNEL]
    method = quantisation.get("quant_method")
    if method == "fp8" and quantisation.get("expert_dtype") in (None, "fp8"):
        block = quantisation.get("weight_block_size")
        return [PER_TENSOR, PER_CHANNEL] if block is None else [_block(block)]
    if method == "fbgemm_fp8":
        return [PER_CHANNEL]
    return _compressed_blocks(quantisation) if method == "compressed-tensors" else None


def without_quantisation(config: Config) -> Config:
    plain = {key: value for key, value in config.items() if key not in _KEYS}
    return (
        plain if text_config(config) is config else plain | {"text_config": without_quantisation(text_config(config))}
    )


def with_block_fp8(config: Config, powers_of_two: bool = False, plain_modules: Sequence[str] = ()) -> Config:
    """As DeepSeek's releases say it. transformers and vLLM both leave `modules_to_not_convert` alone."""
    quantisation: Config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    quantisation["weight_block_size"] = list(BLOCK)
    quantisation |= {"scale_fmt": "ue8m0"} if powers_of_two else {}
    quantisation |= {"modules_to_not_convert": list(plain_modules)} if plain_modules else {}
    return without_quantisation(config) | {"quantization_config": quantisation}
