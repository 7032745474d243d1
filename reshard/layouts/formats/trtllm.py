"""TensorRT-LLM checkpoints, as `trtllm-build` reads them: a config and a safetensors file per rank."""

from collections.abc import Mapping

import numpy as np

from reshard.containers.fetch import Fetcher, materialise
from reshard.containers.files import json_file
from reshard.containers.safetensors import read_header, safetensors_file
from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.schema import EMBED, Config, Slot
from reshard.families.tables.seq2seq import BART_UNUSED_POSITIONS, DECODER, STACKS
from reshard.layouts.base import Layout, Named, Output, Parallel, Target
from reshard.layouts.derive import read_back, skeleton
from reshard.layouts.refusals import refuse_unclaimed, require_ranks
from reshard.layouts.source import Source
from reshard.layouts.tensorrt.configs import ARCHITECTURES, stack_configs, t5_q_scaling
from reshard.layouts.tensorrt.described import described, note_q_scaling
from reshard.layouts.tensorrt.folders import finder, need_weights
from reshard.layouts.tensorrt.needs import one_dtype, whole_model
from reshard.layouts.tensorrt.rebuild import Recorded, hugging_face_config
from reshard.layouts.tensorrt.tables import HEAD_NAME, TOP_TABLE, Variant, in_folder, rank_file, rank_states, stacks_of
from reshard.storage.folder import read_json
from reshard.tensors import ops
from reshard.tensors.dtypes import BF16, F16, F32
from reshard.tensors.tensor import Tensor

_WEIGHTS = (r"rank\d+\.safetensors", r"(encoder|decoder)/rank\d+\.safetensors")
# Where TensorRT-LLM's config.json takes the place of Hugging Face's, that one is kept inside it, under this key.
_KEPT = "huggingface_config"
_LOGITS_BIAS = Slot("logits_bias")


def _without_logits_bias(model: Model) -> Model:
    if bias := model.tensors.get(_LOGITS_BIAS):
        name = model.name_of(_LOGITS_BIAS)
        # Shifting out the sign bit lets -0.0 pass.
        if (materialise(bias) << 1).any():
            raise InputError(f"{name} is not zero, and TensorRT-LLM has no place for it; --drop {name} leaves it out")
        model.findings.drop([name], "all zeros, and TensorRT-LLM has no place for it")
    return model.but(tensors={slot: tensor for slot, tensor in model.tensors.items() if slot != _LOGITS_BIAS})


def _note_engine_differences(model: Model, family: str) -> None:
    settings, note = model.settings, model.findings.note
    if family in ("mistral", "mixtral") and (window := settings.get("sliding_window")):
        note(f"the checkpoint does not hold the sliding window; run the engine with max_attention_window_size {window}")
    if family == "gptj" and model.sizes["ffn"].count != 4 * model.sizes["hidden"].count:
        note("TensorRT-LLM's own GPT-J class takes only an MLP of 4 times the hidden size, which this model has not")
    if settings.get("activation_function") == "gelu":
        note("TensorRT-LLM computes gelu in its tanh form, and the model in the exact one")


def write(model: Model, target: Target) -> Output:
    early, parallel = target.choice("names", "early", "late") == "early", target.parallel
    whole = _without_logits_bias(whole_model(model))
    configs = stack_configs(model, one_dtype(whole), parallel, early)
    _note_engine_differences(model, model.need_family("the trtllm layout").name)
    routers = {s: ops.cast(model.name_of(s), tensor, F32) for s, tensor in whole.tensors.items() if s.role == "router"}
    states = rank_states(whole.but(tensors={**whole.tensors, **routers}), parallel, Variant(early, top_table=not early))
    files = [safetensors_file(path, state) for path, state in states.items()]
    for stack, config in configs.items():
        files.append(json_file(in_folder(stack, "config.json"), config if stack else config | {_KEPT: model.config}))
    ranks = [
        {in_folder(stack, name): tensor for stack in configs for name, tensor in states[rank_file(stack, n)].items()}
        for n in range(parallel.tp * parallel.pp)
    ]
    folders = " and ".join(f"{target.destination}/{stack}".rstrip("/") for stack in configs)
    return Output(files, ranks, f"TensorRT-LLM before 1.3: trtllm-build --checkpoint_dir {folders}", model)


def _parallel(source: Source, stacks: Mapping[str, Recorded]) -> Parallel:
    for recorded in stacks.values():
        if method := recorded.get("quantization_quant_algo") or recorded.get("quantization_kv_cache_quant_algo"):
            raise InputError(f"{source.folder} is quantised with {method}; reshard reads only plain checkpoints")
    sizes = {recorded.parallel() for recorded in stacks.values()}
    if len(sizes) > 1:
        raise InputError(f"the encoder and the decoder in {source.folder} have different parallel sizes")
    return sizes.pop()


def _stored(source: Source, present: list[str], expected: list[str]) -> dict[str, Named]:
    require_ranks(source.folder, present, len(expected), expected.__getitem__)
    return {path: source.sift(head.tensors) for path, head in source.folder.read_each(expected, read_header).items()}


def _restated(model: Model) -> Config:
    """Without tying, which TensorRT-LLM's config does not record."""
    stacks = {stack: Recorded(config) for stack, config in stack_configs(model, F32, Parallel(), early=False).items()}
    return {key: value for key, value in hugging_face_config(stacks).items() if key != "tie_word_embeddings"}


def _routers_narrowed(model: Model) -> Model:
    """Routers are stored in F32. They get the model's dtype back if that loses nothing."""
    dtype, routers = model.tensors[EMBED].dtype, {s: t for s, t in model.tensors.items() if s.role == "router"}
    if dtype not in (F16, BF16) or {tensor.dtype for tensor in routers.values()} != {F32}:
        return model
    values = np.concatenate([array.ravel() for array in Fetcher().arrays(list(routers.values()))])
    with np.errstate(over="ignore"):
        rounded = values >> 16 << 16 if dtype == BF16 else values.view("f4").astype("f2").astype("f4").view("u4")
    if not np.array_equal(values, rounded):
        model.findings.note(f"the routers stay in F32, since {dtype} would round them")
        return model
    narrowed = {slot: ops.cast(model.name_of(slot), tensor, dtype) for slot, tensor in routers.items()}
    return model.but(tensors={**model.tensors, **narrowed})


def read(source: Source) -> Model:
    present = need_weights(source, _WEIGHTS)
    names = STACKS if all("/" in path for path in present) else ("",)
    stacks = {stack: Recorded(read_json(source.folder.need(in_folder(stack, "config.json")))) for stack in names}
    parallel, last = _parallel(source, stacks), stacks[names[-1]]
    stored = _stored(source, present, [rank_file(s, n) for s in names for n in range(parallel.tp * parallel.pp)])
    kept = source.config() if names == STACKS else last.get(_KEPT)
    model = described(source, lambda: hugging_face_config(stacks), kept if isinstance(kept, dict) else {}, _restated)
    family = model.need_family("reading TensorRT-LLM's files").name
    if family not in ARCHITECTURES or stacks_of(model) != names:
        raise InputError(f"{source.folder} does not hold a {family} model")
    if family == "t5":
        note_q_scaling(source, last.get("q_scaling"), t5_q_scaling(model))
    held = {name for state in stored.values() for name in state}
    early = any(name.startswith(f"{DECODER}_layers.") for name in held)
    variant = Variant(early, TOP_TABLE in held, last.embedding_axis())
    outline = skeleton(model, head=HEAD_NAME in held or not last.get("share_embedding_table"))
    outline = outline.but(tensors={slot: tensor for slot, tensor in outline.tensors.items() if slot != _LOGITS_BIAS})
    unused = ((0, BART_UNUSED_POSITIONS), (0, model.sizes["hidden"].count))
    omitted = {slot: unused for slot in outline.tensors if slot.role == "positions"}
    model = read_back(source, outline, lambda slots: rank_states(slots, parallel, variant), stored, omitted)
    if family == "bart":
        source.findings.note("the files omit the first two position rows, which no position uses; they are zeros now")
        zeros = Tensor.zeros(model.tensors[EMBED].dtype, (1, model.sizes["vocab"].count))
        model = model.but(tensors={**model.tensors, _LOGITS_BIAS: zeros})
    if family == "mistral" and model.settings.get("sliding_window") is None and not (kept or source.given_config):
        source.findings.note("the files do not record a sliding window, so the config has none")
    refuse_unclaimed(model, source.folder)
    return _routers_narrowed(model).but(parallel=parallel._asdict())


LAYOUT = Layout(
    "trtllm",
    _WEIGHTS,
    read,
    write,
    markers=(r"(encoder|decoder)/config\.json",),
    find=finder(_WEIGHTS, r"tp\d+", r"pp\d+"),
    sizes=("tp", "pp", "ep"),
    settings={"names": "late"},
    families=tuple(ARCHITECTURES),
)
