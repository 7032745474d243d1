"""vLLM builds its parameters from the config before it reads a file, so the dtypes and the config must agree."""

from reshard.errors import InputError, listed
from reshard.families.config import with_dtype
from reshard.families.model import Model
from reshard.families.schema import EMBED, Config, Slot
from reshard.layouts.vllm_keys import KeySet
from reshard.tensors.dtypes import BF16, F8_E4M3, F16, F32
from reshard.tensors.ops import cast
from reshard.tensors.quantised import Scaled, is_scaled, split_scales
from reshard.tensors.tensor import Tensor

_WAY_OUT = "--dtype bf16 dequantises the model"


def as_vllm_holds(model: Model, keys: KeySet) -> Model:
    """Router biases and FP8 scales are F32 in vLLM. Beside FP8 weights, all else is 16 bits wide."""
    quantised = any(map(is_scaled, model.tensors.values()))
    stored = dtype = model.tensors[EMBED].dtype
    if quantised and dtype == F32:
        model.findings.note("vLLM runs FP8 models in 16 bits, so the F32 weights that are not quantised become BF16")
        dtype = BF16
    if dtype not in (BF16, F16, F32):
        raise InputError(f"vLLM does not serve a model in {dtype.torch_name}; choose a --dtype")
    if quantised and not keys.fp8:
        raise InputError(f"there is no checked FP8 key set for vLLM's {keys.architecture}; {_WAY_OUT}")

    def held(slot: Slot, tensor: Tensor) -> Tensor:
        if is_scaled(tensor):
            return _in_blocks(model, slot, tensor)
        if slot.role == "router_bias":
            return cast(model.name_of(slot), tensor, F32)
        return cast(model.name_of(slot), tensor, dtype) if tensor.dtype == stored != dtype else tensor

    config = with_dtype(model.config, dtype)
    if quantised:
        config["quantization_config"] = _with_plain_modules(model)
    elif config.pop("quantization_config", None):
        model.findings.note("no weight is quantised, so the config's quantization_config is left out")
    return model.but(tensors={slot: held(slot, tensor) for slot, tensor in model.tensors.items()}, config=config)


def _in_blocks(model: Model, slot: Slot, tensor: Tensor) -> Tensor:
    name, quantisation = model.name_of(slot), model.config.get("quantization_config") or {}
    codes, scales, block = split_scales(name, tensor)
    declared = quantisation.get("quant_method") == "fp8" and quantisation.get("weight_block_size") == list(block)
    if not declared or codes.dtype != F8_E4M3:
        raise InputError(
            f"of vLLM's quantised key sets only block FP8 (E4M3) is checked, which {name} is not; {_WAY_OUT}"
        )
    if slot.layer is None:
        raise InputError(f"vLLM does not hold {name} in FP8; {_WAY_OUT}")
    return tensor if scales.dtype == F32 else Tensor.of(Scaled(codes, cast(name, scales, F32), block))


def _with_plain_modules(model: Model) -> Config:
    """vLLM builds every linear layer as FP8, Qwen's routers included, unless the config excludes its exact name."""
    quantisation: Config = model.config.get("quantization_config") or {}
    key = "ignored_layers" if quantisation.get("ignored_layers") else "modules_to_not_convert"
    linear = {
        model.name_of(slot).removesuffix(".weight"): is_scaled(tensor)
        for slot, tensor in model.tensors.items()
        if slot.layer is not None and slot.param == "weight" and tensor.ndim == 2
    }
    excluded = dict.fromkeys(quantisation.get(key) or ())
    if wrong := [name for name in excluded if linear.get(name)]:
        raise InputError(f"the config's {key} lists these, but they are stored in FP8:{listed(wrong)}")
    plain = dict.fromkeys(name for name, is_fp8 in linear.items() if not is_fp8)
    return quantisation | ({key: list(excluded | plain)} if plain else {})
