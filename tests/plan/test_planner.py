"""Plans, held to the guarantees: exact bytes, legal parts, bounded memory, and each source byte read once."""

import io
import pickle
import re
import zipfile
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reshard.containers.files import Data, OutputFile
from reshard.containers.zips import zip_segments
from reshard.engine.queue import Queue
from reshard.engine.threads import run_on_threads
from reshard.engine.worker import Assignment
from reshard.errors import InputError
from reshard.plan.planner import plan_files
from reshard.storage.base import File, combined_crc, crc32c
from reshard.storage.local import LocalStore
from reshard.storage.location import Location
from reshard.tensors.dtypes import I32
from reshard.tensors.sources import Computed, Constant, Stored
from reshard.tensors.tensor import Tensor, concat
from reshard.units import GIB, KIB, MIB
from tests.support.arrays import store_arrays


def store_with_parts(folder, least):
    store = LocalStore(Location.parse(folder))
    store.min_part_nbytes = least
    return store


def execute(plan, store, budget):
    """The bytes of each file, and the bytes read."""
    uploads = {name: store.begin(name, size, "staging") for name, size in plan.sizes.items()}
    results = []
    queue = Queue(plan, [], lambda task, result: results.append(result), lambda: None)
    run_on_threads(queue, Assignment(store.location, uploads, budget), 2)
    files = {name: store.get(upload.token)[0] for name, upload in uploads.items()}
    for name, receipts in queue.receipts.items():
        assert combined_crc((part.crc, part.size) for part in sorted(receipts)) == crc32c(files[name])
    return files, sum(result.nbytes_read for result in results)


def assert_legal_parts(plan, least):
    for name, size in plan.sizes.items():
        parts = sorted(part for task in plan.tasks for part in task.parts if part.file == name)
        assert [part.number for part in parts] == list(range(1, len(parts) + 1))
        assert parts[0].offset == 0 and parts[-1].offset + parts[-1].size == size
        assert all(a.offset + a.size == b.offset and a.size >= least for a, b in pairwise(parts))


class Xor(Computed):
    uses_torch = False

    def __init__(self, *operands):
        super().__init__(operands[0].dtype, operands[0].shape)
        self.operands = operands

    def inputs(self, box):
        return [operand.crop(box) for operand in self.operands]

    def compute(self, box, arrays, out, context):
        return arrays[0] ^ arrays[1]


def random_arrays(shapes):
    return [np.random.default_rng(n).integers(0, 1 << 32, shape, np.uint32) for n, shape in enumerate(shapes)]


@settings(max_examples=60)
@given(st.data())
def test_any_plan_writes_the_right_bytes_in_legal_parts_within_the_budget(tmp_path_factory, data):
    folder, ranks = tmp_path_factory.mktemp("plan"), data.draw(st.sampled_from([1, 2, 4]))
    sizes = st.sampled_from([4, 12, 100, 400, 1000])
    arrays = random_arrays(data.draw(st.lists(st.tuples(sizes, sizes), min_size=1, max_size=6)))
    ranked = [[] for _ in range(ranks)]
    for tensor, array in zip(store_arrays(folder, arrays), arrays):
        how = data.draw(st.sampled_from(["rows", "columns", "copy", "transposed", "first"]))
        tensor, array = (tensor.transposed(), array.T) if how == "transposed" else (tensor, array)
        axis = int(how == "columns")
        parts = zip(tensor.split(axis, ranks), np.split(array, ranks, axis))
        for held, part in zip(ranked, {"copy": [(tensor, array)] * ranks, "first": [(tensor, array)]}.get(how, parts)):
            held.append(part)
    as_zip, late = data.draw(st.booleans()), data.draw(st.integers(0, 1))
    files = [
        OutputFile(f"f{rank}", zip_segments({str(n): (b"head", t) for n, (t, _) in enumerate(held)}))
        if as_zip
        else OutputFile(f"f{rank}", [b"head", *(Data(t, n >= len(held) - late) for n, (t, _) in enumerate(held))])
        for rank, held in enumerate(ranked)
    ]
    least, budget = (
        data.draw(st.sampled_from([0, 64 * KIB, 300 * KIB])),
        data.draw(st.sampled_from([MIB, 8 * MIB, GIB])),
    )
    store = store_with_parts(folder, least)
    try:
        plan = plan_files(files, store, budget)
    except InputError as error:
        budget = int(re.search(r"(\d+)MiB would do", str(error))[1]) * MIB
        plan = plan_files(files, store, budget)
    assert plan.peak_memory <= budget
    assert_legal_parts(plan, least)
    written, nbytes_read = execute(plan, store, budget)
    for rank, held in enumerate(ranked):
        expected = [array.tobytes() for _, array in held]
        if as_zip:
            archive = zipfile.ZipFile(io.BytesIO(written[f"f{rank}"]))
            assert [archive.read(name) for name in archive.namelist()] == [b"head" + data for data in expected]
        else:
            assert written[f"f{rank}"] == b"head" + b"".join(expected)
    assert nbytes_read == pytest.approx(plan.nbytes_read, rel=0.1, abs=4 * KIB)
    if budget == GIB:
        assert nbytes_read <= 1.05 * sum(array.nbytes + 3 for array in arrays)


@pytest.mark.parametrize("least", [0, MIB])
@pytest.mark.parametrize("nbytes", [4, MIB, 3 * MIB, 40 * MIB])
def test_bytes_that_need_no_reads_are_written_too(tmp_path, nbytes, least):
    literal, ones = np.random.default_rng(0).bytes(nbytes), Tensor.filled(Constant(I32, 0x01010101), (nbytes // 4, 1))
    plan = plan_files([OutputFile("f", [literal, Data(ones)])], store := store_with_parts(tmp_path, least), GIB)
    assert execute(plan, store, GIB)[0]["f"] == literal + b"\1" * nbytes


@pytest.mark.parametrize(("count", "pieces"), [(2_000, 1), (20_000, 1), (20_000, 50)])
def test_a_tasks_description_does_not_grow_with_the_header_or_the_number_of_tensors(tmp_path, count, pieces):
    arrays, header = list(random_arrays([(count, 4)])[0]), np.random.default_rng(0).bytes(300 * count)
    rows = store_arrays(tmp_path, arrays)
    file = OutputFile("f", [header, *(Data(concat(rows[at : at + pieces])) for at in range(0, count, pieces))])
    plan = plan_files([file], store := store_with_parts(tmp_path, 0), GIB)
    assert max(len(pickle.dumps(task)) for task in plan.tasks) < 1.2 * MIB
    assert execute(plan, store, GIB)[0]["f"] == header + np.stack(arrays).tobytes()


@pytest.mark.parametrize(("budget", "passes"), [(256 * MIB, 1), (8 * MIB, 2)])
def test_siblings_share_one_read_or_the_plan_says_that_they_cannot(tmp_path, budget, passes):
    [array] = random_arrays([(4096, 2048)])
    [tensor] = store_arrays(tmp_path, [array])
    files = [OutputFile(f"f{rank}", [Data(part)]) for rank, part in enumerate(tensor.split(1, 8))]
    plan = plan_files(files, store := store_with_parts(tmp_path, MIB), budget)
    written, nbytes_read = execute(plan, store, budget)
    assert list(written.values()) == [part.tobytes() for part in np.split(array, 8, 1)]
    assert plan.rereads == (passes > 1)
    assert nbytes_read == array.nbytes if passes == 1 else nbytes_read > 1.5 * array.nbytes


@pytest.mark.parametrize(("axis", "most_requests", "largest_part"), [(0, 96, 16 * MIB), (1, 256, 64 * MIB)])
def test_merging_many_files_of_a_bucket_asks_for_no_crumbs(tmp_path, axis, most_requests, largest_part):
    """64 files of 4 MiB. Joined by rows they can be cut anywhere; by columns, each cut asks every file."""
    files = [File(Location.parse("s3://bucket/ranks"), str(rank), 4 * MIB, "") for rank in range(64)]
    whole = concat([Tensor.of(Stored(file, 0, I32, (4096, 256))) for file in files], axis)
    plan = plan_files([OutputFile("f", [Data(whole)])], store_with_parts(tmp_path, 5 * MIB), 2 * GIB)
    assert plan.nbytes_read == whole.nbytes and plan.requests <= most_requests
    assert max(part.size for task in plan.tasks for part in task.parts) <= largest_part


def test_an_operand_that_every_row_needs_is_not_read_again_for_each_tile(tmp_path):
    weight, row = store_arrays(tmp_path, arrays := random_arrays([(256, 1 << 15), (1 << 15,)]))
    total = Tensor.of(Xor(weight, row.expand(0, 256)))
    plan = plan_files([OutputFile("f", [Data(total)])], store := store_with_parts(tmp_path, 0), GIB)
    written, nbytes_read = execute(plan, store, GIB)
    assert written["f"] == (arrays[0] ^ arrays[1]).tobytes()
    assert nbytes_read <= 1.1 * (weight.nbytes + row.nbytes)


def test_a_short_run_takes_the_neighbour_that_it_would_strand_and_not_a_large_one(tmp_path):
    """Each rank holds 4 MiB of the first tensor, 1 MiB of the second, and 8 MiB of columns of the third."""
    first, second, third = store_arrays(tmp_path, random_arrays([(8192, 1024), (2048, 1024), (2048, 8192)]))
    ranks = zip(first.split(0, 8), second.split(0, 8), third.split(1, 8))
    files = [OutputFile(f"f{rank}", list(map(Data, parts))) for rank, parts in enumerate(ranks)]
    plan = plan_files(files, store_with_parts(tmp_path, 5 * MIB), GIB)
    assert_legal_parts(plan, 5 * MIB)
    assert max(task.nbytes for task in plan.tasks) <= third.nbytes
