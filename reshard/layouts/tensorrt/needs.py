"""What TensorRT-LLM needs of a model: a head, and one dtype."""

from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.schema import HEAD, Slot
from reshard.families.tables.seq2seq import DECODER
from reshard.tensors.dtypes import BF16, F16, F32, DType

DTYPES = {dtype.torch_name: dtype for dtype in (F16, BF16, F32)}


def whole_model(model: Model) -> Model:
    """With the head that TensorRT-LLM always stores."""
    if "encoder_layers" in model.sizes and not any(slot.stack == DECODER for slot in model.tensors):
        raise InputError("the model has no decoder, and TensorRT-LLM's layouts need one")
    if (bias := HEAD._replace(param="bias")) in model.axes and bias not in model.tensors:
        raise InputError("the model has no language-model head, and TensorRT-LLM's layouts need one")
    return model.with_head()


def one_dtype(model: Model) -> DType:
    """The config names one dtype for all but the routers."""
    by_dtype: dict[DType, Slot] = {t.dtype: slot for slot, t in model.tensors.items() if slot.role != "router"}
    if len(by_dtype) > 1 or not by_dtype.keys() <= set(DTYPES.values()):
        found = " and ".join(f"{dtype} ({model.name_of(slot)})" for dtype, slot in by_dtype.items())
        raise InputError(
            f"TensorRT-LLM's layouts hold one dtype, and the model has {found}; choose with --dtype bf16, fp16 or fp32"
        )
    return next(iter(by_dtype))
