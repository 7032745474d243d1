"""`--dtype`: every float weight to one type, except those that the architecture keeps in F32."""

import re
from collections import Counter
from collections.abc import Iterable

from reshard.errors import by_pattern
from reshard.families.config import with_dtype
from reshard.families.model import Model
from reshard.families.quantisation import QUANTISATION_FILES, without_quantisation
from reshard.families.registry import families
from reshard.tensors import fp8, ops
from reshard.tensors.dtypes import BF16, F32, FLOATS, FP8, DType
from reshard.tensors.quantised import Scaled, is_block_fp8
from reshard.tensors.tensor import Tensor
from reshard.transforms.quantise import quantise_model

# Router biases decide which expert a token goes to, in any architecture that has them.
_ALWAYS_F32 = ("e_score_correction_bias", "expert_bias")
# The scales of an FP8 KV cache, which belong to no weight.
_CACHE_SCALE = re.compile(r"attn\.([kv]_proj\.output|[qkv]|kv|prob)_scale$")


def main_dtype(tensors: Iterable[Tensor], among: frozenset[DType] = FLOATS) -> DType | None:
    """The type of most elements."""
    counts: Counter[DType] = Counter()
    for tensor in tensors:
        if tensor.dtype in among:
            counts[tensor.dtype] += tensor.numel
    return counts.most_common(1)[0][0] if counts else None


def _f32_names() -> re.Pattern[str]:
    """The ends of the names that any family keeps in F32."""
    rows = (row for family in families().values() for row in family.rows if row.keep_f32)
    ends = {row.template.rpartition("}.")[2] if row.bare else row.name.rpartition("}.")[2] + ".weight" for row in rows}
    return re.compile(rf"(^|\.)({'|'.join(map(re.escape, sorted({*ends, *_ALWAYS_F32})))})$")


def _without_activation_scales(model: Model) -> Model:
    """They mean nothing once the weights are no longer quantised as they were."""
    named = [(model.name_of(slot), tensor) for slot, tensor in model.tensors.items() if tensor.dtype in FP8]
    gone = [
        f"{name.removesuffix('.weight')}.{leaf}"
        for name, tensor in [*named, *model.extras.items()]
        for piece in tensor.pieces[:1]
        if isinstance(piece.source, Scaled)
        for leaf in piece.source.attached
    ]
    extras = {name: tensor for name, tensor in model.extras.items() if not _CACHE_SCALE.search(name)}
    model.findings.drop([*gone, *sorted(model.extras.keys() - extras.keys())], "a scale of FP8 activations")
    return model.but(extras=extras)


def _without_quantisation_files(model: Model) -> Model:
    for name in sorted(model.side_files.keys() & set(QUANTISATION_FILES)):
        model.findings.note(f"{name} is left behind, since it describes the weights before --dtype")
    return model.but(
        side_files={name: file for name, file in model.side_files.items() if name not in QUANTISATION_FILES}
    )


def cast_model(model: Model, dtype: DType) -> Model:
    quantised = [tensor for tensor in model.every_tensor() if tensor.dtype in FP8]
    if dtype in FP8 and quantised:
        if all(map(is_block_fp8, quantised)):
            return model
        model.findings.note("the source's FP8 weights are quantised again, in blocks of 128 x 128, which rounds twice")
    model = _without_quantisation_files(_without_activation_scales(model)) if quantised else model
    if dtype in FP8:
        return quantise_model(model, main_dtype(model.every_tensor()) or BF16)
    main = main_dtype(model.every_tensor(), FLOATS | FP8)
    mostly_narrow, f32_names, spared = main is not None and main.itemsize < 4, _f32_names(), []
    # What a 16-bit model left in F32 when it was quantised, such as DeepSeek-V3.2's norms, is so on purpose.
    f32_is_chosen = bool(quantised) and main_dtype(model.every_tensor()) != F32

    def converted(name: str, tensor: Tensor, keep_f32: bool) -> Tensor:
        if tensor.dtype in FP8:
            return fp8.dequantise(name, tensor, dtype)
        if tensor.dtype not in FLOATS or tensor.dtype == dtype:
            return tensor
        if keep_f32 and tensor.dtype == F32:
            spared.append(name)
            return tensor
        return ops.cast(name, tensor, dtype)

    family = model.family
    tensors = {
        slot: converted(model.name_of(slot), tensor, f32_is_chosen or family.row(slot).keep_f32)
        for slot, tensor in model.tensors.items()
        if family
    }
    extras = {
        name: converted(name, tensor, mostly_narrow or bool(f32_names.search(name)))
        for name, tensor in model.extras.items()
    }
    if spared:
        model.findings.note(f"kept in F32: {', '.join(by_pattern(spared))}")
    return model.but(tensors=tensors, extras=extras, config=with_dtype(without_quantisation(model.config), dtype))
