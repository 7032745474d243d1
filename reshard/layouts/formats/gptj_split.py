"""The split GPT-J checkpoint of 2021: a torch.save file for each tensor, and `m.pt`, which names them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from reshard.containers.torch_files import TorchFile, torch_file
from reshard.errors import InputError
from reshard.families.model import REBUILT_BUFFER, Model
from reshard.layouts.base import Layout, Named, Output, Target
from reshard.layouts.derive import read_whole, skeleton
from reshard.layouts.gptj.config import gptj_outline
from reshard.layouts.gptj.order import in_jax_order
from reshard.layouts.refusals import refuse_fp8, refuse_unclaimed
from reshard.layouts.rules import Rule, arrange
from reshard.layouts.source import Source
from reshard.layouts.tying import untied
from reshard.storage.base import File
from reshard.storage.folder import inside
from reshard.tensors.boxes import Box
from reshard.tensors.dtypes import F32
from reshard.tensors.ops import full
from reshard.tensors.sources import Array, Computed
from reshard.tensors.tensor import Tensor

if TYPE_CHECKING:
    from reshard.tensors.evaluate import Context

_INDEX = "m.pt"
_LAYER = "transformer.h.{layer}."
_ATTENTION = _LAYER + "attn.attention."
_EMBEDDING = Rule("transformer.wte.weight", "embed")


def _biased(name: str, role: str) -> list[Rule]:
    return [Rule(f"{name}.{param}", role, param=param) for param in ("bias", "weight")]


# In the order of the files' numbers, which is that of the JAX checkpoint that the first ones were made from.
_LAYER_RULES = (
    *(Rule(f"{_ATTENTION}{x}_proj.weight", f"attn.{x[0]}") for x in ("q", "v", "k", "out")),
    *_biased(_LAYER + "mlp.c_fc", "mlp.up"),
    *_biased(_LAYER + "mlp.c_proj", "mlp.down"),
    *_biased(_LAYER + "ln_1", "attn_norm"),
)
_HEAD_RULES = (*_biased("lm_head", "head"), *_biased("transformer.ln_f", "norm"))


class _CausalMask(Computed):
    """F32 ones on and below the diagonal."""

    uses_torch = False

    def inputs(self, box: Box) -> Sequence[Tensor]:
        return ()

    def compute(self, box: Box, arrays: Sequence[Array], out: Array | None, context: "Context") -> Array:
        rows, columns = (np.arange(*edges, dtype="i4") for edges in box)
        out = context.scratch(F32, (len(rows), len(columns))) if out is None else out
        np.greater_equal(rows[:, None], columns, out=out.view("f4"))
        return out


def _parameters(model: Model) -> Named:
    named = arrange(model, (_EMBEDDING, *_LAYER_RULES, *_HEAD_RULES), model.tensors)
    inner = in_jax_order(_LAYER_RULES, model.sizes["layers"].count)
    return {name: named[name] for name in (_EMBEDDING.name, *inner, *(rule.name for rule in _HEAD_RULES))}


def write(model: Model, target: Target) -> Output:
    refuse_fp8(model, "the gptj-split layout")
    model = untied(model)
    state = _parameters(model)
    mask = Tensor.of(_CausalMask(F32, (model.sizes["positions"].size,) * 2)).unsqueeze(0).unsqueeze(0)
    for layer in range(model.sizes["layers"].count):
        prefix = _ATTENTION.format(layer=layer)
        state |= {f"{prefix}bias": mask, f"{prefix}masked_bias": full(-1e9, F32)}
    index = {name: f"b{number}.pt" for number, name in enumerate(state)}
    files = [torch_file(index[name], tensor) for name, tensor in state.items()]
    loader = "torch.load of m.pt, and of each file that it names"
    return Output([*files, torch_file(_INDEX, index, marker=True)], [state], loader, model)


def _bare_tensor(file: File) -> Tensor:
    saved = TorchFile(file)
    return saved.tensor(saved.value)


def _index(source: Source) -> dict[str, str]:
    file = source.folder.need(_INDEX)
    index = TorchFile(file).value
    if not isinstance(index, dict) or not all(type(text) is str for item in index.items() for text in item):
        raise InputError(f"{file.shown} does not map tensor names to file names")
    # The first converter put the folder's own name in front, and its loader ignores that.
    return {name: inside(path, source.folder).rpartition("/")[2] for name, path in index.items()}


def read(source: Source) -> Model:
    index = _index(source)
    files = source.folder.read_each(dict.fromkeys(index.values()), _bare_tensor)
    tensors = source.sift({name: files[path] for name, path in index.items()})
    buffers = (".attention.bias", ".attention.masked_bias")
    tensors = source.discard(tensors, lambda name: name.endswith(buffers), REBUILT_BUFFER)
    found = dict(zip(("vocab_size", "n_embd"), tensors[_EMBEDDING.name].shape)) if _EMBEDDING.name in tensors else {}
    layers = {name.split(".")[2] for name in tensors if name.startswith("transformer.h.")}
    model = gptj_outline(source, found | ({"n_layer": len(layers)} if layers else {}))
    model = read_whole(source, skeleton(model, head=True), _parameters, tensors)
    refuse_unclaimed(model, source.folder)
    return model


LAYOUT = Layout("gptj-split", (r"m\.pt", r"b\d+\.pt"), read, write, markers=(r"m\.pt",), families=("gptj",))
