"""Element types, under their safetensors names."""

from typing import NamedTuple

from reshard.errors import InputError


class DType(NamedTuple):
    name: str
    itemsize: int
    torch_name: str

    def __str__(self) -> str:
        return self.name

    @property
    def bits(self) -> str:
        """The NumPy type that elements are moved as: an unsigned integer of the same width."""
        return f"u{self.itemsize}"


BOOL = DType("BOOL", 1, "bool")
U8 = DType("U8", 1, "uint8")
F8_E5M2 = DType("F8_E5M2", 1, "float8_e5m2")
F8_E4M3 = DType("F8_E4M3", 1, "float8_e4m3fn")
F8_E8M0 = DType("F8_E8M0", 1, "float8_e8m0fnu")
F8_E4M3FNUZ = DType("F8_E4M3FNUZ", 1, "float8_e4m3fnuz")
F8_E5M2FNUZ = DType("F8_E5M2FNUZ", 1, "float8_e5m2fnuz")
F16 = DType("F16", 2, "float16")
BF16 = DType("BF16", 2, "bfloat16")
I32 = DType("I32", 4, "int32")
F32 = DType("F32", 4, "float32")
F64 = DType("F64", 8, "float64")
I64 = DType("I64", 8, "int64")

# In the order of the safetensors library, whose writer puts later ones first.
ALL = (
    BOOL,
    U8,
    DType("I8", 1, "int8"),
    F8_E5M2,
    F8_E4M3,
    F8_E8M0,
    F8_E4M3FNUZ,
    F8_E5M2FNUZ,
    DType("I16", 2, "int16"),
    DType("U16", 2, "uint16"),
    F16,
    BF16,
    I32,
    DType("U32", 4, "uint32"),
    F32,
    DType("C64", 8, "complex64"),
    F64,
    I64,
    DType("U64", 8, "uint64"),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_TORCH_NAME = {dtype.torch_name: dtype for dtype in ALL}

FLOATS = frozenset({F16, BF16, F32, F64})
FP8 = frozenset({F8_E4M3, F8_E5M2, F8_E4M3FNUZ, F8_E5M2FNUZ})

_TYPED = {"bf16": BF16, "fp16": F16, "f16": F16, "half": F16, "fp32": F32, "f32": F32, "float": F32, "fp8": F8_E4M3}
_TYPED |= {dtype.torch_name: dtype for dtype in (BF16, F16, F32, F8_E4M3)}


def parse_dtype(text: str) -> DType:
    """A target dtype, as a user or a config writes it."""
    if dtype := _TYPED.get(text.strip().lower().removeprefix("torch.")):
        return dtype
    raise InputError(f"unknown dtype {text!r}; choose bf16, fp16, fp32 or fp8")
