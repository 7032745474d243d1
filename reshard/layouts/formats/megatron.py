"""Megatron-Core checkpoints: `torch_dist` both ways, and the older file per rank for reading."""

import re
import shlex

from reshard.containers.dcp import CHUNK_FILES, METADATA
from reshard.containers.files import OutputFile
from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.mtp import without_mtp
from reshard.families.tables.deepseek import is_latent
from reshard.layouts.base import Layout, Named, Output, Target
from reshard.layouts.derive import read_whole, skeleton
from reshard.layouts.megatron import dist, settings
from reshard.layouts.megatron.config import to_config
from reshard.layouts.megatron.flags import model_flags, sparse_layers
from reshard.layouts.megatron.legacy import RANK_FOLDER, Ranks
from reshard.layouts.megatron.names import EMBEDDING, OUTPUT, rules
from reshard.layouts.refusals import refuse_fp8, refuse_rope_in_halves, refuse_unclaimed
from reshard.layouts.rules import arrange
from reshard.layouts.runs import HF_FOLDER, ITERATION_TRACKER, note_followed, open_parent, tracked, verl_actor
from reshard.layouts.source import Source
from reshard.layouts.trainers.fields import Fields
from reshard.storage.folder import Folder
from reshard.tensors.dtypes import F32, FP8
from reshard.tensors.ops import full, total

_RELEASE, _RUN_CONFIG = "release", "run_config.yaml"
# Where verl and NeMo put the checkpoint within a step's folder.
_NESTS = ("model", "dist_ckpt", "weights")
_INNER = re.compile("|".join([*_NESTS, _RELEASE, r"iter_\d+"]))
_FAMILIES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "phi3",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "deepseek_v2",
    "deepseek_v3",
)
# More padding rows than this, unless the checkpoint's settings account for them, mean another model's config.
_MAX_PADDING = 8192


def _has_ranks(folder: Folder) -> bool:
    return any(map(RANK_FOLDER.fullmatch, folder.folders))


def _find_within(folder: Folder, depth: int = 2) -> Folder | None:
    names = folder.files.keys()
    is_dist = dist.COMMON in names or (dist.MARKER in names and (METADATA in names or "__0_0.distcp" in names))
    if is_dist or _has_ranks(folder):
        return folder
    nests = (_find_within(folder.sub(name), depth - 1) for name in _NESTS if depth and name in folder.folders)
    return next(filter(None, nests), None)


def find(folder: Folder) -> Folder | None:
    """The iteration that a tracker names is returned even if it is unfinished, for `read` to say what it lacks."""
    text = tracked(folder, ITERATION_TRACKER) or ""
    name = f"iter_{int(text):07}" if re.fullmatch(r"[0-9]{1,18}", text) else _RELEASE if text == _RELEASE else None
    if name and name in folder.folders:
        return _find_within(folder.sub(name)) or folder.sub(name)
    return _find_within(verl_actor(folder))


def _add_homes(source: Source) -> None:
    """The config and tokenizer lie outside the checkpoint's folder: in verl's huggingface/, or beside the tracker."""
    note_followed(source)
    folder = source.folder
    while source.config_file() is None:
        if HF_FOLDER in folder.folders:
            source.homes.append(folder.sub(HF_FOLDER))
        parent = open_parent(folder) if _INNER.fullmatch(folder.location.name) else None
        if parent is None:
            return
        if ITERATION_TRACKER in parent.files and "config.json" in parent.files:
            source.homes.append(parent)
        folder = parent


def _gives_run_config(source: Source) -> bool:
    return source.given_config is not None and source.given_config[1].name.endswith((".yaml", ".yml"))


def _run_config(source: Source) -> Fields | None:
    file = source.config_file() if _gives_run_config(source) else source.folder.find(_RUN_CONFIG)
    return settings.from_run_config(file) if file else None


def _model(source: Source, args: Fields | None, stored_vocab: int) -> Model:
    """A Hugging Face config says more than Megatron's settings, so it comes first where there is one."""
    _add_homes(source)
    config = {} if _gives_run_config(source) else source.config()
    if args:
        settings.refuse_variants(args)
    elif not config:
        raise InputError(f"{source.folder} has no args and no {_RUN_CONFIG}; give the model's config with --config")
    if args and not (config if source.given_config else "model_type" in config):
        vocab = settings.true_vocabulary(args)
        config = to_config(args, min(filter(None, (vocab, stored_vocab)), default=1))
        padding = "" if vocab else ", and its vocabulary includes any padding"
        source.findings.note(
            f"the config is made from {args.origin}: it has no token ids{padding}; "
            "--config gives a Hugging Face config instead"
        )
    model = without_mtp(source.model(config))
    model.need_family_among(_FAMILIES, "the megatron layout")
    refuse_rope_in_halves(model, "Megatron")
    if args:
        settings.check_against(model, args)
    return model


def _without_padding(source: Source, model: Model, args: Fields | None, tensors: Named) -> Named:
    """Too few rows are left for `read_back` to refuse."""
    vocab, trimmed = model.sizes["vocab"].size, dict(tensors)
    most = max(vocab + _MAX_PADDING, settings.padded_vocabulary(args, vocab) if args else 0)
    is_too_small = args and settings.true_vocabulary(args) and vocab < args.size("vocab_size")
    for name in (EMBEDDING, OUTPUT):
        if name in tensors and (rows := sum(tensors[name].shape[:1])) > vocab:
            if rows > most or is_too_small:
                raise InputError(
                    f"the config's vocabulary of {vocab} would cut more than padding from the {rows} rows of {name}; "
                    "--config names another"
                )
            source.findings.drop([f"{name}[{vocab}:{rows}]"], "vocabulary padding")
            trimmed[name] = tensors[name].narrow(0, 0, vocab)
    return trimmed


def _with_gammas(source: Source, tensors: Named) -> Named:
    source.findings.note("the norms are stored as gamma - 1, so 1 is added, and the sum rounded to their dtype")
    norms = {name: tensor for name, tensor in tensors.items() if name.endswith("layernorm.weight")}
    return tensors | {name: total(name, [norm, full(1, F32, norm.shape)]) for name, norm in norms.items()}


def _rotates_pairs(model: Model, args: Fields | None) -> bool:
    if not (args and args.get("rotary_interleaved")):
        return False
    if is_latent(model) or args.get("qk_layernorm") or args.get("rotary_percent", 1) != 1:
        raise InputError(
            "the megatron layout covers rotary_interleaved only for whole heads with no norms of their own"
        )
    return True


def read(source: Source) -> Model:
    folder = source.folder
    args = _run_config(source)
    if _has_ranks(folder):
        ranks = Ranks(source)
        args = args or ranks.args
        model = _model(source, args, ranks.rows(EMBEDDING))
        tensors = ranks.joined(model)
    else:
        tensors, common, shown = dist.load(source)
        args = args or settings.from_args(common, shown)
        model = _model(source, args, sum(tensors[EMBEDDING].shape[:1]) if EMBEDDING in tensors else 0)
    if any(tensor.dtype in FP8 for tensor in tensors.values()):
        raise InputError(f"{folder} holds FP8 parameters, which the megatron layout does not cover")
    tensors = _without_padding(source, model, args, tensors)
    if args and args.get("layernorm_zero_centered_gamma"):
        tensors = _with_gammas(source, tensors)
    table = rules(model, pairs=_rotates_pairs(model, args))
    outline = skeleton(model, head=OUTPUT in tensors or not model.tied)
    model = read_whole(source, outline, lambda slots: arrange(slots, table, slots.tensors), tensors)
    refuse_unclaimed(model, folder)
    kinds = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}
    sizes = {size: args.size(f"{kind}_model_parallel_size", default=1) for size, kind in kinds.items() if args}
    return model.but(parallel=sizes)


def write(model: Model, target: Target) -> Output:
    refuse_fp8(model, "the megatron layout")
    model = without_mtp(model)
    refuse_rope_in_halves(model, "Megatron")
    model.with_head()  # Refuses a bare base model.
    alike, layers = len(set(sparse_layers(model))) == 1, target.choice("layers", "auto", "separate")
    loader = f"Megatron-LM, at any parallel sizes: --load {shlex.quote(target.destination)} {model_flags(model)}"
    state = dist.state_dict(model, stacked=alike and layers == "auto")
    files = [file._replace(name=f"{_RELEASE}/{file.name}") for file in dist.files(state, target.max_shard_nbytes)]
    return Output([*files, OutputFile(ITERATION_TRACKER, [_RELEASE.encode()], marker=True)], [state], loader, model)


LAYOUT = Layout(
    "megatron",
    (f"{_RELEASE}/{CHUNK_FILES}", f"{_RELEASE}/{re.escape(dist.COMMON)}"),
    read,
    write,
    markers=tuple(map(re.escape, (ITERATION_TRACKER, f"{_RELEASE}/{METADATA}", f"{_RELEASE}/{dist.MARKER}"))),
    find=find,
    priority=20,
    settings={"layers": "auto"},
    families=_FAMILIES,
)
