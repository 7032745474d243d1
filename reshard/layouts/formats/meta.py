"""Meta's Llama releases: a `consolidated.NN.pth` per tensor rank, and params.json."""

import re

from reshard.containers.files import json_file
from reshard.containers.torch_files import read_state_dict, torch_file
from reshard.errors import InputError
from reshard.families.model import REBUILT_BUFFER, Model
from reshard.layouts.base import Layout, Named, Output, Parallel, Target
from reshard.layouts.derive import read_back, skeleton
from reshard.layouts.meta import params as meta_params
from reshard.layouts.meta.names import META_RULES
from reshard.layouts.refusals import refuse_fp8, refuse_unclaimed, require_ranks
from reshard.layouts.rules import arrange
from reshard.layouts.source import Source
from reshard.layouts.spread import CUTS, Spread, even
from reshard.layouts.trainers.fields import Fields
from reshard.storage.folder import read_json

_FILE = r"consolidated\.(\d{2,4})\.pth"
_PARAMS = "params.json"
_EMBED, _HEAD, _QUERY = "tok_embeddings.weight", "output.weight", "layers.0.attention.wq.weight"
# The axis along which each generation cuts its embedding.
_EMBEDDING_CUTS = {"llama3": {"vocab": even}, "llama2": {"hidden": even}}


def _file_name(rank: int) -> str:
    return f"consolidated.{rank:02}.pth"


def _ranks(model: Model, spread: Spread, tp: int) -> dict[str, Named]:
    shares = spread.shares(model, Parallel(tp))
    return {_file_name(rank.tp): arrange(model, META_RULES, parts) for rank, parts in shares.items()}


def write(model: Model, target: Target) -> Output:
    embedding = _EMBEDDING_CUTS[target.choice("generation", *_EMBEDDING_CUTS)]
    refuse_fp8(model, "the meta layout")
    # Meta's model class gives every rank KV heads of its own.
    states = _ranks(model.with_head(), Spread({**CUTS, "kv_heads": even}, {"embed": embedding}), target.parallel.tp)
    files = [torch_file(name, state) for name, state in states.items()]
    files.append(json_file(_PARAMS, meta_params.from_model(model)))
    return Output(files, list(states.values()), f"Meta's reference code, on {len(states)} model-parallel ranks", model)


def _stored(source: Source) -> dict[str, Named]:
    numbers = {int(match[1]) for name in source.folder.files if (match := re.fullmatch(_FILE, name))}
    files = source.folder.read_each(map(_file_name, range(max(numbers, default=0) + 1)), read_state_dict)
    return {
        file: source.discard(source.sift(held), lambda name: name.endswith("rope.freqs"), REBUILT_BUFFER)
        for file, held in files.items()
    }


def _model(source: Source, stored: dict[str, Named]) -> Model:
    """A Hugging Face config says more than params.json, so it comes first where there is one."""
    config, file = source.config(), source.config_file()
    params = None
    if file and "n_heads" in config and "model_type" not in config:
        params, config = Fields(config, file.shown), {}
    elif file := source.folder.find(_PARAMS):
        params = Fields(read_json(file), file.shown)
    elif not config:
        raise InputError(f"{source.folder} has no {_PARAMS}; give it, or a Hugging Face config, with --config")
    if params:
        meta_params.refuse_variants(params)
    if params and not config:
        rows = sum(sum(held[_HEAD].shape[:1]) for held in stored.values() if _HEAD in held)
        config = meta_params.to_config(params, rows)
        source.findings.note(meta_params.caveat(config))
    model = source.model(config)
    model.need_family_among(("llama", "mistral"), "the meta layout")
    if params:
        meta_params.check_against(model, params)
    return model


def _check_rank_count(source: Source, model: Model, stored: dict[str, Named]) -> None:
    """Nothing records the number of ranks, but a rank's share of the query heads shows it."""
    query, whole = stored[_file_name(0)].get(_QUERY), model.sizes["heads"].size
    if query is None or query.shape[1:] != (model.sizes["hidden"].size,) or not query.numel or whole % query.shape[0]:
        return
    require_ranks(source.folder, stored, whole // query.shape[0], _file_name)


def read(source: Source) -> Model:
    stored = _stored(source)
    model = _model(source, stored)
    _check_rank_count(source, model, stored)
    embed = stored[_file_name(0)].get(_EMBED)
    whole_rows = embed is None or embed.shape[1:] == (model.sizes["hidden"].size,)
    spread = Spread(by_role={"embed": _EMBEDDING_CUTS["llama3" if whole_rows else "llama2"]})
    model = read_back(source, skeleton(model, head=True), lambda slots: _ranks(slots, spread, len(stored)), stored)
    refuse_unclaimed(model, source.folder)
    return model.but(parallel={"tp": len(stored)})


LAYOUT = Layout(
    "meta",
    (_FILE,),
    read,
    write,
    markers=(re.escape(_PARAMS),),
    sizes=("tp",),
    settings={"generation": "llama3"},
    families=("llama",),
)
