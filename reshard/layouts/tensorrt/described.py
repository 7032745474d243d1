"""Which config describes the files: the user's, the one kept with them, or one rebuilt from TensorRT-LLM's."""

from collections.abc import Callable

from reshard.errors import InputError, listed
from reshard.families.model import Model
from reshard.families.schema import Config
from reshard.layouts.source import Source


class UnrecordedError(InputError):
    """The files do not hold enough to rebuild the Hugging Face config."""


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


def note_q_scaling(source: Source, recorded: object, right: float) -> None:
    if not isinstance(recorded, float) or abs(recorded - right) > 1e-6:
        source.findings.note(
            f"the checkpoint's q_scaling is {recorded}, where T5 needs {right:.5f}: "
            "an engine built from it computes other values than the model does"
        )
