"""`--dtype fp8`: the weights that the family marks, in blocks of 128 x 128."""

from itertools import accumulate

from reshard.errors import InputError, listed
from reshard.families.model import Model
from reshard.families.quantisation import quantisation_of, with_block_fp8
from reshard.families.schema import HEAD, Slot
from reshard.tensors import fp8
from reshard.tensors.dtypes import F32, FLOATS, FP8, DType
from reshard.tensors.tensor import Tensor, concat


def quantise_model(model: Model, plain: DType) -> Model:
    """Weights in another kind of FP8 are quantised anew, or become `plain` if the family does not mark them."""
    family = model.need_family("--dtype fp8")
    fused: dict[str, list[Slot]] = {}
    for slot in model.tensors:
        if family.row(slot).fp8 and slot.param == "weight":
            fused.setdefault(model.name_of(slot), []).append(slot)
    if not fused:
        raise InputError(f"the {family.name} family marks no weights for FP8; choose bf16, fp16 or fp32")
    parts = {name: [model.tensors[slot] for slot in slots] for name, slots in fused.items()}
    if unfit := [name for name, held in parts.items() if held[0].dtype not in FLOATS | FP8]:
        raise InputError(f"these weights are not floats, so they cannot be quantised:{listed(unfit)}")
    powers_of_two = "ue8m0" in (quantisation_of(model.config).get("scale_fmt"), model.settings.get("scale_fmt"))
    tensors = {slot: _floats(model.name_of(slot), tensor, plain) for slot, tensor in model.tensors.items()}
    for name, slots in fused.items():
        # Slots that are stored as one matrix share its grid.
        whole = fp8.quantise(name, concat([_floats(name, part, F32) for part in parts[name]]), powers_of_two)
        edges = [0, *accumulate(part.shape[0] for part in parts[name])]
        tensors |= {slot: whole.narrow(0, edges[k], edges[k + 1]) for k, slot in enumerate(slots)}
    extras = {name: _floats(name, tensor, plain) for name, tensor in model.extras.items()}
    matrices = [model.name_of(slot) for slot, tensor in tensors.items() if tensor.ndim == 2 and tensor.dtype not in FP8]
    matrices += [family.name_of(HEAD), *(name for name, tensor in extras.items() if tensor.ndim == 2)]
    modules = sorted({name.removesuffix(".weight") for name in matrices if name.endswith(".weight")})
    return model.but(tensors=tensors, extras=extras, config=with_block_fp8(model.config, powers_of_two, modules))


def _floats(name: str, tensor: Tensor, dtype: DType) -> Tensor:
    return fp8.dequantise(name, tensor, dtype) if tensor.dtype in FP8 else tensor
