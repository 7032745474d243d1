"""What every layout promises, for every family that it holds. A new layout or family is picked up from its registry.

These are the checks that need no knowledge of a format. Each layout's own tests compare it with the real tool.
"""

import functools
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file

import reshard
from reshard.families.registry import families
from reshard.layouts.registry import layouts
from tests.support import conformance, models

FAMILIES = sorted({family.name for family in families().values()})
WRITTEN = {name: layout for name, layout in layouts().items() if layout.write}
FIRST, SECOND = {"tp": 2, "pp": 2, "ep": 2}, {"tp": 4, "pp": 1, "ep": 1}
# A layout's own files that hold no tensor, so that a reader can do without them.
NO_WEIGHTS = ("common.pt",)


class Pair(NamedTuple):
    layout: str
    family: str

    def options(self, sizes=FIRST):
        taken = set(WRITTEN[self.layout].sizes) - (set() if conformance.has_experts(self.family) else {"ep"})
        needed = conformance.OPTIONS.get(self) or conformance.OPTIONS.get(self.layout, {})
        sizes = {size: value for size, value in sizes.items() if size in taken}
        return {"to": self.layout, "max_shard_size": "300KB", **sizes, **needed}


PAIRS = [Pair(name, family) for name, layout in WRITTEN.items() for family in layout.families or FAMILIES]
READABLE = [pair for pair in PAIRS if WRITTEN[pair.layout].read]


def each(pairs):
    return pytest.mark.parametrize("pair", pairs, ids="-".join)


def one_family_each(pairs):
    """For what does not depend on the family."""
    return each([*{pair.layout: pair for pair in sorted(pairs, key=lambda pair: pair.family == "llama")}.values()])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(lambda family: conformance.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def written(source, tmp_path_factory):
    @functools.cache
    def write(pair):
        folder = tmp_path_factory.mktemp("written")
        reshard.convert(source(pair.family), folder, workers=1, **pair.options())
        return folder

    return write


def weight_files(folder, pair):
    pattern = re.compile("|".join(WRITTEN[pair.layout].weights))
    files = {name: data for name, data in models.contents(folder, NO_WEIGHTS).items() if pattern.fullmatch(name)}
    assert files, "no file has a name that the layout declares"
    return files


def assert_equal_models(a, b):
    comparison = reshard.diff(a, b)
    assert comparison.equal, comparison


@each(READABLE)
def test_it_reads_back_as_the_same_model(pair, source, written, tmp_path):
    report = reshard.convert(written(pair), tmp_path)
    assert (report.source_layout, report.family) == pair
    assert_equal_models(source(pair.family), written(pair))
    if conformance.in_transformers(pair.family):
        assert torch.equal(*(conformance.logits(folder, pair.family) for folder in (tmp_path, source(pair.family))))


@each([pair for pair in READABLE if WRITTEN[pair.layout].sizes])
def test_recutting_gives_what_cutting_the_source_gives(pair, source, written, tmp_path):
    reshard.convert(written(pair), tmp_path / "recut", **pair.options(SECOND))
    reshard.convert(source(pair.family), tmp_path / "cut", **pair.options(SECOND))
    assert_equal_models(source(pair.family), tmp_path / "recut")
    recut, cut = (weight_files(tmp_path / name, pair) for name in ("recut", "cut"))
    assert recut.keys() == cut.keys()
    assert [name for name in cut if recut[name] != cut[name]] == []


@each(PAIRS)
def test_bytes_do_not_depend_on_workers_or_memory(pair, source, written, tmp_path):
    convert = functools.partial(reshard.convert, source(pair.family), tmp_path, workers=3, **pair.options())
    try:
        convert(memory="1MiB")
    except reshard.InputError as error:
        convert(memory=re.search(r"(\d+MiB) would do", str(error))[1])
    first, second = models.contents(written(pair)), models.contents(tmp_path)
    assert [name for name in first.keys() | second.keys() if first.get(name) != second.get(name)] == []


def as_bytes(tensor):
    return models.bits(tensor).numpy().tobytes()


def described(states):
    return sorted((name, str(t.dtype), t.shape, as_bytes(t)) for state in states for name, t in state.items())


@each(PAIRS)
def test_load_gives_what_the_files_hold(pair, source, written):
    options = pair.options()
    tp, pp = options.get("tp", 1), options.get("pp", 1)
    ranks = [reshard.load(source(pair.family), rank=rank, **options) for rank in range(tp * pp)]
    with pytest.raises(reshard.InputError, match="rank"):
        reshard.load(source(pair.family), rank=tp * pp, **options)
    files = weight_files(written(pair), pair)
    stored = {name: load_file(written(pair) / name) for name in files if name.endswith(".safetensors")}
    if stored and not any("/" in name for name in stored):
        assert described(ranks) == described(stored.values())
    everything = b"".join(files.values())
    assert [name for state in ranks for name, t in state.items() if as_bytes(t)[-64:] not in everything] == []
    whole = sum(tensor.numel() for tensor in models.tensors(source(pair.family)).values())
    assert sum(tensor.numel() for state in ranks for tensor in state.values()) >= 0.9 * whole
    if pp > 1:
        # Ranks are numbered stage by stage, so the first layer's norm is on the first tp of them.
        norm = conformance.first_norm(source(pair.family))
        holders = [r for r, state in enumerate(ranks) if any(torch.equal(t.float(), norm) for t in state.values())]
        assert holders == list(range(tp))


def damages(names):
    """The ends of the list show a lost count; one in the middle shows a gap."""
    return dict.fromkeys([names[0], names[len(names) // 2], names[-1]])


@each(READABLE)
def test_a_missing_file_is_refused(pair, written, tmp_path):
    folder = shutil.copytree(written(pair), tmp_path / "copy", ignore=shutil.ignore_patterns("reshard.json"))
    for name in damages(list(weight_files(folder, pair))):
        (folder / name).rename(tmp_path / "aside")
        with pytest.raises(reshard.InputError):
            reshard.convert(folder, tmp_path / "out")
        assert not (tmp_path / "out").exists()
        (tmp_path / "aside").rename(folder / name)


@one_family_each(READABLE)
def test_a_short_file_is_refused_by_name(pair, written, tmp_path):
    folder = shutil.copytree(written(pair), tmp_path / "copy", ignore=shutil.ignore_patterns("reshard.json"))
    files = weight_files(folder, pair)
    for name in damages(list(files)):
        (folder / name).write_bytes(files[name][: len(files[name]) // 2])
        with pytest.raises(reshard.InputError, match=re.escape(Path(name).name)):
            reshard.convert(folder, tmp_path / "out")
        (folder / name).write_bytes(files[name])


@one_family_each(PAIRS)
def test_an_unknown_tensor_is_kept_or_refused(pair, source, tmp_path):
    state = models.tensors(source(pair.family)) | {"value_head.weight": torch.ones(3, 5)}
    models.write(tmp_path / "hf", state, models.config_of(source(pair.family)))
    try:
        reshard.convert(tmp_path / "hf", tmp_path / "out", **pair.options())
    except reshard.InputError as error:
        assert "value_head.weight" in str(error)
    else:
        assert_equal_models(tmp_path / "hf", tmp_path / "out")


@one_family_each(PAIRS)
def test_fp8_codes_are_never_written_without_their_scales(pair, source, tmp_path):
    """One weight, with one scale for all of it, which any family's source may hold."""
    state = models.tensors(source(pair.family))
    name = next(name for name in sorted(state) if re.search(r"\.(o|o_proj|out_proj)\.weight$", name))
    state |= {name: state[name].to(torch.float8_e4m3fn), name + "_scale": torch.tensor(0.37)}
    quantisation = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    models.write(tmp_path / "hf", state, models.config_of(source(pair.family)) | quantisation)
    try:
        reshard.convert(tmp_path / "hf", tmp_path / "out", **pair.options({}))
    except reshard.InputError as error:
        assert re.search("fp8|F8_", str(error), re.IGNORECASE)
    else:
        assert_equal_models(tmp_path / "hf", tmp_path / "out")


@one_family_each(READABLE)
@pytest.mark.parametrize("dtype", ["bf16", "fp8"])
def test_a_dtype_is_held_or_refused(pair, dtype, tmp_path):
    conformance.save(tmp_path / "hf", pair.family, **conformance.in_blocks(pair.family))
    try:
        reshard.convert(tmp_path / "hf", tmp_path / "out", dtype=dtype, **pair.options({}))
    except reshard.InputError as error:
        assert dtype == "fp8" and re.search("fp8|F8_", str(error), re.IGNORECASE)
    else:
        reshard.convert(tmp_path / "hf", tmp_path / "cast", dtype=dtype)
        assert_equal_models(tmp_path / "cast", tmp_path / "out")


@one_family_each(PAIRS)
def test_a_bucket_gets_the_same_files(pair, source, written, s3):
    import s3fs

    reshard.convert(source(pair.family), s3 / "out", dst_option=s3.options, **pair.options())
    bucket = s3fs.S3FileSystem(**s3.options, skip_instance_cache=True)
    files = weight_files(written(pair), pair)
    assert [name for name in damages(list(files)) if bucket.cat_file(s3 / f"out/{name}") != files[name]] == []
    if WRITTEN[pair.layout].read:
        assert reshard.diff(source(pair.family), s3 / "out", dst_option=s3.options).equal


@one_family_each(PAIRS)
def test_overwriting_leaves_no_file_of_the_layout(pair, source, written, tmp_path):
    folder = shutil.copytree(written(pair), tmp_path / "copy", ignore=shutil.ignore_patterns("reshard.json"))
    reshard.convert(source(pair.family), folder, overwrite=True)
    reshard.convert(source(pair.family), tmp_path / "fresh")
    assert models.contents(folder).keys() == models.contents(tmp_path / "fresh").keys()


@pytest.mark.parametrize("layout", [name for name, layout in WRITTEN.items() if layout.families])
def test_another_family_is_refused(layout, source, tmp_path):
    other = next(family for family in FAMILIES if family not in WRITTEN[layout].families)
    with pytest.raises(reshard.InputError, match=other):
        reshard.convert(source(other), tmp_path / "out", **Pair(layout, other).options({}))
