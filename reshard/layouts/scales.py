"""Pairing FP8 weights with their stored scales, and storing them apart again."""

import functools
import re
from collections.abc import Mapping

from reshard.errors import InputError, listed
from reshard.families.quantisation import PER_CHANNEL, PER_TENSOR, fp8_blocks, quantisation_of
from reshard.families.schema import Config
from reshard.layouts.base import Named
from reshard.tensors.boxes import Shape
from reshard.tensors.dtypes import BF16, F8_E8M0, F16, F32, FP8, U8
from reshard.tensors.quantised import Scaled, Spelling, as_scaled, grid_of, is_scaled
from reshard.tensors.tensor import Tensor

HF_SCALE = Spelling().leaf

_SCALES = (HF_SCALE, "weight_scale", "scale")
# What scales the activations of a weight's module.
_ATTACHED = ("input_scale", "activation_scale", "input_scale_ub")
_SCALE_DTYPES = (F32, BF16, F16, F8_E8M0, U8)
_SCALE_ENDING = re.compile(rf"\.(?:{'|'.join(_SCALES + _ATTACHED)})$")


def scale_name(name: str, leaf: str) -> str:
    """`X.weight` has `X.<leaf>`. Another name, such as that of fused experts, has `<name>_scale_inv` and so on."""
    return name[: -len("weight")] + leaf if name.endswith(".weight") else f"{name}_{leaf.removeprefix('weight_')}"


def weight_of(name: str, tensors: Mapping[str, Tensor]) -> str:
    """The FP8 weight that a stored scale belongs to. Any other name is returned as it is."""
    if "scale" not in name:
        return name
    endings = (scale_name("", leaf) for leaf in _SCALES + _ATTACHED)
    owners = [_SCALE_ENDING.sub(".weight", name), *(name.removesuffix(ending) for ending in endings)]
    return next((owner for owner in owners if owner in tensors and tensors[owner].dtype in FP8), name)


def opaque_quantisation(config: Config) -> str | None:
    """The name of the config's quantisation, if reshard can move its bytes but not cut or cast them."""
    if fp8_blocks(config) is not None:
        return None
    quantisation = quantisation_of(config)
    variant = quantisation.get("format") or quantisation.get("expert_dtype")
    return str(quantisation.get("quant_method") or "an unnamed method") + (f" ({variant})" if variant else "")


@functools.lru_cache(maxsize=256)
def _fitting(shape: Shape, stored: Shape, blocks: tuple[Shape, ...]) -> tuple[Shape, int] | None:
    """The block whose grid the scales fill, and how many axes of length 1 they lack at the end."""
    for matrix_block in blocks:
        block = ((1,) * len(shape) + matrix_block)[2:]
        squeezed = len(shape) - len(stored)
        may_squeeze = squeezed > 0 and matrix_block in (PER_TENSOR, PER_CHANNEL)
        if grid_of(shape, block) == stored + (1,) * squeezed * may_squeeze:
            return block, squeezed
    return None


def _wanted(shape: Shape, blocks: tuple[Shape, ...]) -> str:
    return " or ".join(str(list(grid_of(shape, ((1,) * len(shape) + block)[2:]))) for block in blocks)


def with_scales(tensors: Mapping[str, Tensor], config: Config, leaf: str | None = None) -> Named:
    """Each FP8 weight as a quantised tensor, in place of it and its scales.

    Scales keep the last name that they are found under. `leaf` is a layout's own for them, which is not kept.
    """
    paired, unscaled, unfit = dict(tensors), [], []
    blocks = tuple(fp8_blocks(config) or ())
    attachable = [kind for kind in _ATTACHED if any(name.endswith(kind) for name in tensors)]
    for name, codes in tensors.items():
        if codes.dtype not in FP8 or is_scaled(codes):
            continue
        for found in (leaf,) if leaf else _SCALES:
            if scales := paired.pop(scale_name(name, found), None):
                break
        if not scales:
            unscaled.append(name)
        elif scales.dtype not in _SCALE_DTYPES:
            unfit.append(f"{name} has scales of {scales.dtype}")
        elif not (fit := _fitting(codes.shape, scales.shape, blocks)):
            unfit.append(f"{name} {list(codes.shape)} has {list(scales.shape)}, not {_wanted(codes.shape, blocks)}")
        else:
            block, squeezed = fit
            for _ in range(squeezed):
                scales = scales.unsqueeze(scales.ndim)
            attached = _take_attached(name, attachable, paired)
            spelling = Spelling(HF_SCALE if leaf else found, squeezed)
            paired[name] = Tensor.of(Scaled(codes, scales, block, spelling, attached, name.rpartition(".weight.")[0]))
    faults = [f"these FP8 tensors have no scale; --drop GLOB leaves them out:{listed(unscaled)}"] if unscaled else []
    faults += [f"the scales of these FP8 tensors do not fit them and the config:{listed(unfit)}"] if unfit else []
    if faults:
        raise InputError("\n".join(faults))
    return paired


def _take_attached(name: str, leaves: list[str], tensors: Named) -> Named:
    keys = {leaf: scale_name(name, leaf) for leaf in leaves}
    return {leaf: tensors.pop(key) for leaf, key in keys.items() if key in tensors and tensors[key].numel == 1}


def scales_apart(tensors: Mapping[str, Tensor], leaf: str | None = None) -> Named:
    """Each quantised tensor as its codes, followed by its scales: under `leaf`, or else as the source named them."""
    stored: Named = {}
    for name, tensor in tensors.items():
        if not is_scaled(tensor):
            stored[name] = tensor
            continue
        whole = as_scaled(name, tensor)
        scales = whole.scales
        for _ in range(min(whole.spelling.squeezed, scales.ndim)):
            scales = scales.select(scales.ndim - 1, 0) if scales.shape[-1] == 1 else scales
        stored[name], stored[scale_name(name, leaf or whole.spelling.leaf)] = whole.codes, scales
        for kind, value in whole.attached.items():
            stored[scale_name(name, kind)] = value
    return stored
