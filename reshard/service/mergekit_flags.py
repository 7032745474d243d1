"""mergekit-moe's flags: each is honoured, noted as pointless, or refused."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from reshard.errors import InputError
from reshard.options import Count, Options, Strict, validated

_STREAMED = "weights are streamed a few rows at a time"
_IN_FLIGHT = "adapters are merged as they are read, into the model's dtype"
_WRITING = "every worker writes its own parts"
_ONE_DEVICE = "only the routers' forward pass uses a GPU, and one holds it"
_POINTLESS = {
    "load_in_4bit": _STREAMED,
    "load_in_8bit": _STREAMED,
    "lazy_unpickle": _STREAMED,
    "low_cpu_memory": _STREAMED,
    "read_to_gpu": _ONE_DEVICE,
    "multi_gpu": _ONE_DEVICE,
    "async_write": _WRITING,
    "write_threads": _WRITING,
    "clone_tensors": "a tensor may be written any number of times",
    "transformers_cache": "hub models are read in place, not downloaded",
    "lora_merge_cache": _IN_FLIGHT,
    "unsafe_truncate_embeddings": "only the base model's embeddings are used",
    "trust_remote_code": "no model here has code of its own, and reshard would not run it",
    "verbose": "--json gives the whole report",
}


def _flag(default: Any, description: str = "Accepted, with no effect here.") -> Any:
    return Field(default=default, description=description)


class MergekitFlags(Strict):
    """The flags that `convert` does not have."""

    i_understand_this_is_not_useful_without_training: bool = _flag(
        False, "Allow routers from prompts for experts that all come from one model."
    )
    out_shard_size: str | int | None = _flag(None, "--max-shard-size, with k, M and B for 1e3, 1e6 and 1e9 bytes.")
    num_threads: Count | None = _flag(None, "The same as --workers.")
    cuda: bool = _flag(False, "The same as --device cuda.")
    gpu_rich: bool = _flag(False, "The same as --device cuda.")
    copy_tokenizer: bool = _flag(True, "Copy the base model's tokenizer.")
    write_model_card: bool = _flag(True, "Copy the base model's README.")
    quiet: bool = _flag(False, "Print no progress.")
    safe_serialization: bool = _flag(True, "Write safetensors. The other choice is refused.")
    allow_crimes: bool = _flag(False, "Refused.")
    lora_merge_dtype: str | None = _flag(None, "Refused.")
    trust_remote_code: bool = _flag(False, "Refused if the base model has code of its own.")
    load_in_4bit: bool = _flag(False)
    load_in_8bit: bool = _flag(False)
    lazy_unpickle: bool = _flag(False)
    low_cpu_memory: bool = _flag(False)
    read_to_gpu: bool = _flag(False)
    multi_gpu: bool = _flag(False)
    async_write: bool = _flag(False)
    write_threads: int | None = _flag(None)
    clone_tensors: bool = _flag(False)
    transformers_cache: str | None = _flag(None)
    lora_merge_cache: str | None = _flag(None)
    unsafe_truncate_embeddings: bool = _flag(False)
    verbose: int = _flag(0)

    def notes(self) -> list[str]:
        return [
            f"--{key.replace('_', '-')} has no effect here: {why}"
            for key, why in _POINTLESS.items()
            if getattr(self, key)
        ]


class MoeOptions(MergekitFlags, Options):
    """Everything that `moe` takes."""


def _shard_size(size: str | int) -> str | int:
    """mergekit's B is a billion, where ours is a byte."""
    text = str(size).strip().lower()
    return text[:-1] + "g" if text[-1:] == "b" and text[-2:-1].isdigit() else size


def moe_options(given: Mapping[str, Any]) -> MoeOptions:
    """The options, with mergekit's spellings turned into ours."""
    values = dict(given)
    if (device := str(values.get("device")).lower()) == "cuda:0":
        values["device"] = "cuda"
    elif device.startswith("cuda:"):
        raise InputError(f"--device {device}: give --device cuda, and choose the GPU with CUDA_VISIBLE_DEVICES")
    flags = validated(MoeOptions, values)
    if not flags.safe_serialization:
        raise InputError("--no-safe-serialization: reshard writes Hugging Face weights only as safetensors")
    if flags.allow_crimes:
        raise InputError("--allow-crimes: models must be of one family; --family NAME treats them all as that one")
    if flags.lora_merge_dtype:
        raise InputError(f"--lora-merge-dtype: {_IN_FLIGHT}; the config's dtype sets the output's")
    synonyms = {
        "max_shard_size": flags.out_shard_size and _shard_size(flags.out_shard_size),
        "workers": flags.num_threads,
        "device": "cuda" if flags.cuda or flags.gpu_rich else None,
    }
    return validated(MoeOptions, {key: value for key, value in synonyms.items() if value is not None} | values)
