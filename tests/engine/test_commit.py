"""The commit protocol: a kill at every storage operation, and seeded interleavings of several drivers."""

import functools
import itertools
import json
import shutil

import pytest

import reshard
from reshard.engine import record
from reshard.errors import InputError, OccupiedError, RunError
from tests.support import models
from tests.support.operations import Operations
from tests.support.servers import s3_client

GUARD, MANIFEST = "INCOMPLETE.safetensors", "reshard.json"
OLD, NEW = {"tp": 2, "pp": 2}, {"tp": 2}


@pytest.fixture
def operations(monkeypatch):
    return Operations(monkeypatch)


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    small = tiny("mistral", num_hidden_layers=2)
    return models.write(tmp_path_factory.mktemp("source"), models.tensors(small), models.config_of(small))


@pytest.fixture(scope="module")
def outputs(source, tmp_path_factory):
    """The files of the old job and of the new one."""
    folder = tmp_path_factory.mktemp("outputs")
    return [
        models.contents(reshard.convert(source, folder / str(n), **job).destination, ())
        for n, job in enumerate([OLD, NEW])
    ]


def assert_whole_or_visibly_incomplete(files, outputs):
    """Loaders need a config, or in PyTorch's case any rank files at all, and stop at the guard."""
    visible = {name: data for name, data in files.items() if not name.startswith(".reshard/") and name != GUARD}
    owners = [output for output in outputs if visible.items() <= output.items()]
    assert owners, f"two outputs are mixed: {sorted(files)}"
    if MANIFEST in visible:
        assert visible in owners
    if "config.json" in visible or (visible and GUARD not in files):
        assert any({name for name in output if name.startswith("shard")} <= visible.keys() for output in owners)


def assert_no_open_uploads(place, folder):
    if place.url.startswith("s3://"):
        client = s3_client(place.options["endpoint_url"])
        for name in (GUARD, MANIFEST, "config.json", "shard-00001-model-00001-of-00001.safetensors"):
            assert not client.list_multipart_uploads(Bucket=place.url[5:], Prefix=f"{folder}/{name}").get("Uploads")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("place", ["local", "s3", "strict-gcs"], indirect=True)
def test_a_kill_at_every_operation(place, overwrite, source, outputs, operations):
    for number in itertools.count():
        folder = str(number)
        for name, data in outputs[0].items() if overwrite else ():
            place.store(folder).put(name, data, durable=False)
        job = functools.partial(
            reshard.convert, source, place / folder, **NEW, overwrite=overwrite, dst_option=place.options
        )
        killed = operations.kill_at(number, job)
        assert_whole_or_visibly_incomplete(files := place.files(folder), outputs)
        if overwrite and json.loads(files.get(".reshard/job.json", "{}")).get("state") == "writing":
            assert outputs[0].items() <= files.items()
        job()
        assert place.files(folder) == outputs[1]
        assert_no_open_uploads(place, folder)
        if not killed:
            assert number > 40
            break


@pytest.mark.parametrize("place", ["local", "s3", "strict-gcs"], indirect=True)
def test_clean_leaves_the_old_output_or_finishes_the_new(place, source, outputs, operations):
    seen = set()
    for number in itertools.count(0, 7):
        store = place.store(str(number))
        for name, data in {**outputs[0], "notes.txt": b"mine"}.items():
            store.put(name, data, durable=False)
        job = functools.partial(
            reshard.convert, source, store.location.url, **NEW, overwrite=True, dst_option=place.options
        )
        killed = operations.kill_at(number, job)
        seen.add(status := reshard.clean(store.location.url, dst_option=place.options).status)
        files = place.files(str(number))
        assert files.pop("notes.txt") == b"mine"
        assert files in {"cancelled": outputs[:1], "finished": outputs[1:]}.get(status, outputs)
        assert_no_open_uploads(place, number)
        if not killed:
            break
    assert {"cancelled", "finished", "nothing"} <= seen


@pytest.mark.parametrize("place", ["strict-gcs"], indirect=True)
def test_a_driver_that_wakes_after_its_commit_was_finished_publishes_no_guard(place, source, outputs, operations):
    """On GCS a late twin can stage parts again after they were swept."""
    store, stalled = place.store("out"), []

    def stall(operation):
        if not stalled and (held := record.load(store)) and held.record.state == "clearing":
            stalled.extend((file.name, store.read(file)) for file in store.walk(held.record.staging))
            reshard.clean(place / "out", dst_option=place.options)
            for name, data in stalled:
                store.put(name, data)

    operations.under(stall, lambda: reshard.convert(source, place / "out", **NEW, dst_option=place.options))
    assert stalled and store.listing().files.keys() == outputs[1].keys()


interleavings = pytest.mark.parametrize(("place", "seeds"), [("local", 80), ("strict-gcs", 15)], indirect=["place"])


def run_together(operations, place, seed, source, outputs, jobs):
    calls = [functools.partial(reshard.convert, source, place / seed, **job, dst_option=place.options) for job in jobs]
    return operations.interleave(seed, calls, lambda: assert_whole_or_visibly_incomplete(place.files(seed), outputs))


@interleavings
def test_the_same_job_twice_at_once_succeeds_twice(place, seeds, source, outputs, operations):
    for seed in range(seeds):
        results = run_together(operations, place, seed, source, outputs, [NEW, NEW])
        assert all(isinstance(result, reshard.Report) for result in results), (seed, results)
        assert place.files(seed) == outputs[1], seed


@interleavings
def test_of_two_jobs_one_is_refused(place, seeds, source, outputs, operations):
    for seed in range(seeds):
        results = run_together(operations, place, seed, source, outputs, [OLD, NEW])
        [winner] = [number for number, result in enumerate(results) if isinstance(result, reshard.Report)]
        assert isinstance(results[1 - winner], OccupiedError), (seed, results)
        assert place.files(seed) == outputs[winner], seed


@interleavings
def test_overwrite_cancels_the_other_job_and_outputs_never_mix(place, seeds, source, outputs, operations):
    for seed in range(seeds):
        results = run_together(operations, place, seed, source, outputs, [OLD, NEW | {"overwrite": True}])
        assert isinstance(results[0], reshard.Report | RunError | OccupiedError), (seed, results)
        assert isinstance(results[1], reshard.Report), (seed, results)
        assert place.files(seed) == outputs[1], seed


@interleavings
def test_three_exports_keep_latest_moving_forwards_and_whole(place, seeds, source, operations, tmp_path):
    for seed in range(seeds // 2):
        run, seen = tmp_path / f"run{seed}", [0]

        def export(step, run=run, seed=seed):
            shutil.copytree(source, run / "saving")
            (run / "saving").rename(run / f"checkpoint-{step}")
            return reshard.export(run, place / seed, keep=1, dst_option=place.options)

        def check(seed=seed, seen=seen):
            files = place.files(seed)
            seen.append(int(files.get("LATEST", b"step-0")[5:]))
            assert seen[-1] >= seen[-2]
            assert (
                not seen[-1] or {f"step-{seen[-1]}/{name}" for name in (MANIFEST, "model.safetensors")} <= files.keys()
            )

        results = operations.interleave(seed, [functools.partial(export, step) for step in (9, 10, 100)], check)
        assert all(isinstance(result, reshard.Report | RunError) for result in results), (seed, results)
        assert not any(isinstance(result, InputError) for result in results)
        assert seen[-1] == 100 and results[2].step == 100
        reshard.export(run, place / seed, keep=1, dst_option=place.options)
        assert {name.partition("/")[0] for name in place.files(seed)} == {"LATEST", "step-100"}, seed
