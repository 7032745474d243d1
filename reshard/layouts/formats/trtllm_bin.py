"""TensorRT-LLM's first format for T5: a raw file for each tensor and rank, and a `config.ini`."""

import re
from collections.abc import Iterator

from reshard.containers.files import OutputFile
from reshard.containers.raw import raw_file, read_raw
from reshard.errors import InputError, listed
from reshard.families.model import Model
from reshard.families.schema import Config
from reshard.families.tables.seq2seq import DECODER, STACKS
from reshard.layouts.base import Layout, Named, Output, Parallel, Target
from reshard.layouts.derive import read_whole, sizes_as_stored, skeleton
from reshard.layouts.refusals import refuse_unclaimed
from reshard.layouts.rules import Rule, arrange
from reshard.layouts.source import Source
from reshard.layouts.spread import Spread
from reshard.layouts.tensorrt import ini
from reshard.layouts.tensorrt.configs import t5_q_scaling
from reshard.layouts.tensorrt.described import described, note_q_scaling
from reshard.layouts.tensorrt.folders import finder, need_weights
from reshard.layouts.tensorrt.needs import one_dtype, whole_model
from reshard.storage.base import File
from reshard.storage.folder import read_text
from reshard.tensors.dtypes import F32
from reshard.tensors.tensor import Tensor

_WEIGHTS = (r"((encoder|decoder)\..+|shared|lm_head)\.weight(\.\d{1,4})?\.bin",)
_SPREAD = Spread(by_role={"embed": {}})
_MLP = {"mlp.in": "wi", "mlp.gate": "wi", "mlp.up": "wi2", "mlp.down": "wo"}


def _rules() -> Iterator[Rule]:
    yield Rule("shared.weight", "embed")
    yield Rule("lm_head.weight", "head")
    yield Rule("{stack}.final_layer_norm.weight", "norm")
    yield Rule("{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", "relative_bias", transposed=True)
    block = "{stack}.block.{layer}.layer."
    for number, (role, module) in enumerate([("attn", "SelfAttention"), ("cross", "EncDecAttention")]):
        yield Rule(f"{block}{number}.layer_norm.weight", f"{role}_norm")
        yield Rule(f"{block}{number}.{module}.qkv.weight", [f"{role}.{x}" for x in "qkv"])
        yield Rule(f"{block}{number}.{module}.o.weight", f"{role}.o")
    for stack in STACKS:
        mlp = f"{block}{1 + (stack == DECODER)}"
        yield Rule(f"{mlp}.layer_norm.weight", "mlp_norm", stack=stack)
        yield from (Rule(f"{mlp}.DenseReluDense.{name}.weight", role, stack=stack) for role, name in _MLP.items())


def _rank_states(model: Model, tp: int) -> list[Named]:
    return [arrange(model, _rules(), parts) for parts in _SPREAD.shares(model, Parallel(tp)).values()]


def _by_stem(states: list[Named]) -> Named:
    """Each file's tensor, under its name without `.bin`. A cut tensor carries its rank's number, also at tp 1."""
    return {
        name if name == "shared.weight" or name.endswith("layer_norm.weight") else f"{name}.{rank}": tensor
        for rank, state in enumerate(states)
        for name, tensor in state.items()
    }


def write(model: Model, target: Target) -> Output:
    whole = whole_model(model)
    text = ini.ini_text(model, one_dtype(whole))
    states = _rank_states(whole, target.parallel.tp)
    files = [raw_file(f"{stem}.bin", tensor) for stem, tensor in _by_stem(states).items()]
    loader = "TensorRT-LLM's examples/enc_dec/build.py, of November 2023 to April 2024"
    return Output([*files, OutputFile(ini.NAME, [text.encode()], marker=True)], states, loader, model)


def _restated(model: Model) -> Config:
    return ini.Ini(ini.ini_text(model, F32), ini.NAME).hugging_face_config()


def read(source: Source) -> Model:
    stems = [name.removesuffix(".bin") for name in need_weights(source, _WEIGHTS)]
    file = source.folder.need(ini.NAME)
    recorded = ini.Ini(read_text(file), file.shown)
    model = described(source, recorded.hugging_face_config, source.config(), _restated)
    model.need_family_among(LAYOUT.families, "the trtllm-bin layout")
    note_q_scaling(source, recorded.decoder.get("q_scaling"), t5_q_scaling(model))
    # Only the names give the rank count. If the last ranks are lost, the other files have the wrong sizes.
    tp = 1 + max((int(found[1]) for stem in stems if (found := re.search(r"\.(\d+)$", stem))), default=0)
    outline, dtype = skeleton(model, head=True), recorded.dtype
    with sizes_as_stored(source):
        expected = _by_stem(_rank_states(outline, tp))
    if missing := sorted(expected.keys() - set(stems)):
        raise InputError(f"{source.folder} lacks files:{listed(f'{stem}.bin' for stem in missing)}")

    def tensor_in(file: File) -> Tensor:
        pattern = expected.get(file.name.removesuffix(".bin"))
        return read_raw(file, dtype, pattern.shape if pattern else (file.size // dtype.itemsize,))

    try:
        tensors = source.folder.read_each([f"{stem}.bin" for stem in stems], tensor_in)
    except InputError as error:
        raise InputError(f"{error}\nThose sizes follow from the config at tp {tp}; is a rank lost?") from None
    stored = source.sift({name.removesuffix(".bin"): tensor for name, tensor in tensors.items()})
    model = read_whole(source, outline, lambda _: expected, stored)
    refuse_unclaimed(model, source.folder)
    return model.but(parallel={"tp": tp})


LAYOUT = Layout(
    "trtllm-bin",
    _WEIGHTS,
    read,
    write,
    markers=(re.escape(ini.NAME),),
    find=finder(_WEIGHTS, r"tp\d+"),
    sizes=("tp",),
    families=("t5",),
)
