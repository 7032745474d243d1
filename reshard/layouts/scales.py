"""Pairing FP8 weights with their stored scales, and storing them apart again."""

from collections.abc import Mapping

from reshard.errors import InputError, listed
from reshard.families.schema import Config
from reshard.layouts.base import Named
from reshard.tensors.dtypes import FP8
from reshard.tensors.quantised import Scaled, grid_of, is_scaled, split_scales
from reshard.tensors.tensor import Tensor

HF_SCALE = "weight_scale_inv"


def scale_name(name: str, leaf: str) -> str:
    """`X.weight` has `X.<leaf>`; a name with no `.weight`, such as fused experts', takes the place of `weight`."""
    return name.removesuffix("weight") + leaf if name.endswith(".weight") else name + leaf.removeprefix("weight")


def opaque_quantisation(config: Config) -> str | None:
    """The name of the config's quantisation, if reshard can move its bytes but not cut or cast them."""
    quantisation = config.get("quantization_config")
    if not quantisation:
        return None
    method = str(quantisation.get("quant_method")) if isinstance(quantisation, dict) else "an unknown method"
    return None if method == "fp8" and quantisation.get("weight_block_size") else method


def with_scales(tensors: Mapping[str, Tensor], config: Config, leaf: str = HF_SCALE) -> Named:
    """Each FP8 weight as a quantised tensor, in place of it and its scale."""
    paired, unscaled = dict(tensors), []
    block = tuple((config.get("quantization_config") or {}).get("weight_block_size") or (128, 128))
    for name, codes in tensors.items():
        if codes.dtype in FP8 and not is_scaled(codes):
            if (scales := paired.pop(scale_name(name, leaf), None)) is None:
                unscaled.append(name)
                continue
            full_block = (1,) * (codes.ndim - 2) + block
            if scales.shape != grid_of(codes.shape, full_block):
                raise InputError(
                    f"the scales of {name} {list(codes.shape)} are {list(scales.shape)}, not one per block"
                )
            paired[name] = Tensor.of(Scaled(codes, scales, full_block))
    if unscaled:
        raise InputError(f"these FP8 tensors have no scale:{listed(unscaled)}")
    return paired


def scales_apart(tensors: Mapping[str, Tensor], leaf: str = HF_SCALE) -> Named:
    """Each quantised tensor as its codes, followed by its scales."""
    stored: Named = {}
    for name, tensor in tensors.items():
        if tensor.dtype in FP8 and is_scaled(tensor):
            stored[name], stored[scale_name(name, leaf)], _ = split_scales(name, tensor)
        else:
            stored[name] = tensor
    return stored
