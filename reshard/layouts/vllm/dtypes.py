"""vLLM builds its parameters from the config before it reads a file, so the dtypes and the config must agree."""

from reshard.errors import InputError, listed
from reshard.families.config import with_dtype
from reshard.families.model import Model
from reshard.families.quantisation import quantisation_of, without_quantisation
from reshard.families.schema import EMBED, Config, Slot
from reshard.layouts.vllm.keys import KeySet
from reshard.tensors.dtypes import BF16, F16, F32
from reshard.tensors.fp8 import ScalesInF32
from reshard.tensors.ops import cast
from reshard.tensors.quantised import Scaled, as_scaled, is_block_fp8, is_scaled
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

    config = with_dtype(without_quantisation(model.config), dtype)
    config |= {"quantization_config": _with_plain_modules(model)} if quantised else {}
    return model.but(tensors={slot: held(slot, tensor) for slot, tensor in model.tensors.items()}, config=config)


def _in_blocks(model: Model, slot: Slot, tensor: Tensor) -> Tensor:
    """With F32 scales, named `weight_scale_inv` whatever the source called them."""
    name, quantisation = model.name_of(slot), quantisation_of(model.config)
    whole = as_scaled(name, tensor)
    declared = quantisation.get("quant_method") == "fp8" and quantisation.get("activation_scheme") == "dynamic"
    if not (declared and is_block_fp8(tensor)) or whole.attached:
        raise InputError(
            "of vLLM's quantised key sets only fp8 in blocks of 128 x 128, with dynamic activations, is checked, "
            f"and {name} is not that; {_WAY_OUT}, and --dtype fp8 then quantises it so"
        )
    if slot.layer is None:
        raise InputError(f"vLLM does not hold {name} in FP8; {_WAY_OUT}")
    scales = whole.scales if whole.scales.dtype == F32 else Tensor.of(ScalesInF32(whole.scales))
    return Tensor.of(Scaled(whole.codes, scales, whole.block))


def _with_plain_modules(model: Model) -> Config:
    """vLLM builds every linear layer as FP8, Qwen's routers included, unless the config excludes its exact name."""
    quantisation = quantisation_of(model.config)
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
