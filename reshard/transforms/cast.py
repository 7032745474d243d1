"""`--dtype`: every float weight to one type, except those that the architecture keeps in F32."""

import re
from collections import Counter
from collections.abc import Iterable

from reshard.errors import InputError, by_pattern
from reshard.families.config import with_dtype
from reshard.families.model import Model
from reshard.families.registry import families
from reshard.tensors import ops
from reshard.tensors.dtypes import F32, FLOATS, FP8, DType
from reshard.tensors.tensor import Tensor

# Router biases decide which expert a token goes to, in any architecture that has them.
_ALWAYS_F32 = ("e_score_correction_bias", "expert_bias")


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


def cast_model(model: Model, dtype: DType) -> Model:
    if dtype in FP8 or any(tensor.dtype in FP8 for tensor in model.every_tensor()):
        raise InputError("FP8 tensors cannot be cast")
    main = main_dtype(model.every_tensor(), FLOATS | FP8)
    mostly_narrow, f32_names, spared = main is not None and main.itemsize < 4, _f32_names(), []

    def converted(name: str, tensor: Tensor, keep_f32: bool) -> Tensor:
        if tensor.dtype not in FLOATS or tensor.dtype == dtype:
            return tensor
        if keep_f32 and dtype != F32:
            spared.append(name)
            return tensor
        return ops.cast(name, tensor, dtype)

    family = model.family
    tensors = {
        slot: converted(model.name_of(slot), tensor, tensor.dtype == F32 and family.row(slot).keep_f32)
        for slot, tensor in model.tensors.items()
        if family
    }
    extras = {
        name: converted(name, tensor, tensor.dtype == F32 and (mostly_narrow or bool(f32_names.search(name))))
        for name, tensor in model.extras.items()
    }
    if spared:
        model.findings.note(f"kept in F32: {', '.join(by_pattern(spared))}")
    return model.but(tensors=tensors, extras=extras, config=with_dtype(model.config, dtype))
