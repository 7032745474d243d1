"""What both layouts do alike: finding the files, choosing a config, and checking that a model suits the engine."""

import re
from collections.abc import Callable, Sequence

from reshard.errors import InputError, by_pattern, listed
from reshard.families.model import Model
from reshard.families.schema import HEAD, Config, Slot
from reshard.families.tables.seq2seq import DECODER
from reshard.layouts.base import matching
from reshard.layouts.source import Source
from reshard.storage.folder import Folder
from reshard.tensors.dtypes import BF16, F16, F32, DType

DTYPES = {dtype.torch_name: dtype for dtype in (F16, BF16, F32)}


class UnrecordedError(InputError):
    """The files do not hold enough to rebuild the Hugging Face config."""


def _outputs_below(folder: Folder, weights: Sequence[str], levels: Sequence[str]) -> list[Folder]:
    if any(matching(folder, weights)):
        return [folder]
    inner = [folder.sub(name) for name in folder.folders if levels and re.fullmatch(levels[0], name)]
    return [found for child in inner for found in _outputs_below(child, weights, levels[1:])]


def finder(weights: Sequence[str], *levels: str) -> Callable[[Folder], Folder | None]:
    """The converters write into subfolders named for the parallel sizes, such as `tp2/pp1`.

    Of several, none is chosen: the reader gets the folder above them, and says what it holds.
    """

    def find(folder: Folder) -> Folder | None:
        found = _outputs_below(folder, weights, levels)
        return folder if len(found) > 1 else next(iter(found), None)

    return find


def need_weights(source: Source, weights: Sequence[str]) -> list[str]:
    if source.file:
        raise InputError(f"{source.file} is only a part of a TensorRT-LLM checkpoint; name the checkpoint's folder")
    if not (paths := list(matching(source.folder, weights))):
        inner = ", ".join(f"{name}/" for name in source.folder.folders[:8])
        raise InputError(
            f"{source.folder} itself holds no TensorRT-LLM weights" + f"; name one of {inner}" * bool(inner)
        )
    return paths


def _given(source: Source) -> Model:
    config = source.config()
    if "architecture" in config and "architectures" not in config:
        raise InputError("--config names a config of TensorRT-LLM's; give the Hugging Face one, or leave --config out")
    model = source.model(config)
    model.need_family("reading TensorRT-LLM's files")
    return model


def described(source: Source, rebuild: Callable[[], Config], kept: Config, restate: Callable[[Model], Config]) -> Model:
    """The model by `--config`, else by the Hugging Face config `kept` with the files, else by the rebuilt one.

    `restate` gives what would be rebuilt from files written for a model. It shows whether `kept` is still true.
    """
    try:
        config = rebuild()
    except UnrecordedError:
        if not source.given_config:
            raise
        return _given(source)
    rebuilt = source.model(config)
    if source.given_config:
        model = _given(source)
        if differing := [slot for slot in model.axes | rebuilt.axes if model.axes.get(slot) != rebuilt.axes.get(slot)]:
            names = [(model if slot in model.axes else rebuilt).name_of(slot) for slot in differing]
            raise InputError(f"--config and the config in {source.folder} disagree on these tensors:{listed(names, 4)}")
        return model
    if kept.get("model_type") == config["model_type"]:
        model = source.model(kept)
        if all(config.get(key, value) == value for key, value in restate(model).items()):
            return model
        source.findings.note("the Hugging Face config in the checkpoint disagrees with TensorRT-LLM's, and is not used")
    source.findings.note("the config is rebuilt from TensorRT-LLM's; --config gives the original and its tokenizer")
    return rebuilt


def all_claimed(source: Source, model: Model) -> Model:
    """A tensor under one of TensorRT-LLM's names would mean nothing in another layout."""
    if model.extras:
        glob = next(iter(by_pattern(model.extras)))
        raise InputError(
            f"{source.folder} holds tensors that its config does not account for:{listed(model.extras)}\n"
            f"--drop '{glob}' leaves them out"
        )
    return model


def note_q_scaling(source: Source, recorded: object, right: float) -> None:
    if not isinstance(recorded, float) or abs(recorded - right) > 1e-6:
        source.findings.note(
            f"the checkpoint's q_scaling is {recorded}, where T5 needs {right:.5f}: "
            "an engine built from it computes other values than the model does"
        )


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
