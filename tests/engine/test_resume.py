"""Interrupted jobs, faulty stores, and sources that change."""

import collections
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import reshard
from reshard.engine import journal
from reshard.engine.queue import Queue
from reshard.errors import SourceChangedError, StorageError, StoreUnavailableError
from reshard.storage import requests
from tests.support import models
from tests.support.faulty_proxy import faulty_proxy
from tests.support.relay import relay
from tests.support.servers import s3_client


@pytest.fixture(scope="module")
def undisturbed(medium, tmp_path_factory):
    return models.contents(reshard.convert(medium, tmp_path_factory.mktemp("undisturbed"), tp=2).destination)


def without_manifest(files):
    return {name: data for name, data in files.items() if name != "reshard.json"}


@pytest.fixture
def after_tasks(monkeypatch):
    """Make something happen once, when that many tasks have finished."""

    def arrange(count, action):
        done, finished = Queue.done, itertools.count(1)

        def counted(queue, result):
            done(queue, result)
            if next(finished) == count:
                action()

        monkeypatch.setattr(Queue, "done", counted)

    return arrange


def ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("place", ["local", "s3", "strict-gcs"], indirect=True)
def test_a_rerun_does_only_what_is_missing(place, medium, undisturbed, after_tasks):
    after_tasks(6, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        reshard.convert(medium, place / "out", tp=2, workers=1, memory="128MiB", dst_option=place.options)
    assert place.store("out").listing().files == {}
    report = reshard.convert(medium, place / "out", tp=2, dst_option=place.options)
    assert report.bytes_resumed > 40e6 and report.bytes_read < report.source_bytes - 40e6
    assert report.bytes_resumed + report.bytes_written == sum(map(len, undisturbed.values()))
    assert without_manifest(place.files("out")) == undisturbed
    again = reshard.convert(medium, place / "out", tp=2, dst_option=place.options)
    assert (again.status, again.bytes_read, again.bytes_written) == ("unchanged", 0, 0)


@pytest.mark.parametrize("place", ["local", "s3", "strict-gcs"], indirect=True)
def test_a_journalled_part_that_the_store_lost_is_written_again(place, medium, undisturbed, after_tasks):
    from reshard.engine import record

    after_tasks(4, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        reshard.convert(medium, place / "out", tp=2, workers=1, dst_option=place.options)
    store = place.store("out")
    upload = record.load(store).record.upload("shard-00001-model-00001-of-00001.safetensors")
    if place.url.startswith("gs"):
        store.delete(store.walk(upload.token)[0])
    else:
        store.put_part(upload, b"what a power cut leaves")
    store.put(f"{record.load(store).record.staging}/journal/torn", b"x\x9c")
    reshard.convert(medium, place / "out", tp=2, dst_option=place.options)
    assert without_manifest(place.files("out")) == undisturbed


def heed_ctrl_c():
    """A shell's background job ignores it, and so would the child."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_real_signal(s3, medium, undisturbed, tmp_path, cli, how):
    source = s3.upload(medium, "in")
    with relay(s3.options["endpoint_url"], 0.001, 40e6) as slow:
        command = ["convert", source, tmp_path, "--tp", 2, "--memory", "64MiB", "--src-option", f"endpoint_url={slow}"]
        with subprocess.Popen(
            [sys.executable, "-m", "reshard", *map(str, command)],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=heed_ctrl_c,
        ) as job:
            while len(list(tmp_path.glob(".reshard/*/journal/*"))) < 2:
                assert job.poll() is None
                time.sleep(0.02)
            job.send_signal(how)
            stderr = job.communicate(timeout=20)[1]
    assert how == signal.SIGKILL or (job.returncode == 130 and "interrupted" in stderr and "Traceback" not in stderr)
    assert "Resuming" in cli("convert", source, tmp_path, "--tp", 2, *s3.flags("src")).stderr
    assert models.contents(tmp_path) == undisturbed


def test_a_changed_input_starts_the_job_afresh(medium, tmp_path, after_tasks):
    source = shutil.copytree(medium, tmp_path / "source")
    after_tasks(4, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        reshard.convert(source, tmp_path / "out", tp=2)
    with open(next(source.glob("*.safetensors")), "r+b") as file:
        file.seek(100_000)
        file.write(b"new")
    assert reshard.convert(source, tmp_path / "out", tp=2).bytes_resumed == 0
    assert reshard.diff(source, tmp_path / "out").equal


@pytest.mark.parametrize("changed", ["config.json", "model-00001-of-00001.safetensors"])
def test_a_source_that_changes_under_the_job_publishes_nothing(medium, tmp_path, after_tasks, changed):
    source = shutil.copytree(medium, tmp_path / "source")
    after_tasks(2, lambda: os.utime(source / changed))
    with pytest.raises(SourceChangedError, match=changed):
        reshard.convert(source, tmp_path / "out", tp=2)
    assert list((tmp_path / "out").iterdir()) == []


def test_by_products_survive_an_interruption(medium, s3, tmp_path, after_tasks, monkeypatch):
    monkeypatch.setattr(journal, "_EVERY_SHARE", 0)
    reshard.convert(medium, tmp_path, to="meta")
    after_tasks(5, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        reshard.convert(medium, s3 / "out", to="meta", dst_option=s3.options)
    assert reshard.convert(medium, s3 / "out", to="meta", dst_option=s3.options).bytes_resumed
    assert without_manifest(s3.files("out")) == models.contents(tmp_path)


@pytest.mark.parametrize("place", ["s3", "strict-gcs"], indirect=True)
def test_passing_faults_of_every_kind_on_every_kind_of_request(place, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("RESHARD_REQUEST_TIMEOUT", "3")
    reshard.convert(tiny(), tmp_path, tp=2)
    source, seen, kinds = place.upload(tiny(), "in"), collections.Counter(), itertools.cycle(["503", "lost", "cut"])

    def fault(method, path):
        seen[method, path] += 1
        return "hang" if seen.total() == 9 else next(kinds) if seen[method, path] == 1 else None

    with faulty_proxy(place.options["endpoint_url"], fault) as proxy:
        options = place.options | {"endpoint_url": proxy}
        report = reshard.convert(source, place / "out", tp=2, src_option=options, dst_option=options)
    assert report.retries > 5
    assert without_manifest(place.files("out")) == models.contents(tmp_path)


def open_uploads(s3):
    key = "out/shard-00001-model-00001-of-00001.safetensors"
    return s3_client(s3.options["endpoint_url"]).list_multipart_uploads(Bucket=s3.url[5:], Prefix=key).get("Uploads")


def test_a_denial_ends_the_job_with_its_cause_and_leaves_nothing(s3, medium):
    def fault(method, path):
        return "403" if "partNumber=2" in path else "hang" if "partNumber=3" in path else None

    with (
        faulty_proxy(s3.options["endpoint_url"], fault) as proxy,
        pytest.raises(StorageError, match="AccessDenied") as caught,
    ):
        reshard.convert(medium, s3 / "out", tp=2, dst_option={"endpoint_url": proxy})
    assert caught.value.report["status"] == "failed"
    assert s3.files("out") == {} and not open_uploads(s3)


def test_an_outage_ends_the_job_and_keeps_its_parts(s3, medium, monkeypatch):
    monkeypatch.setattr(requests, "ATTEMPTS", 2)
    outage = faulty_proxy(s3.options["endpoint_url"], lambda method, path: "503" if "partNumber=5" in path else None)
    with outage as proxy, pytest.raises(StoreUnavailableError, match=r"(?s)SlowDown.*resumes"):
        reshard.convert(medium, s3 / "out", tp=2, workers=1, dst_option={"endpoint_url": proxy})
    assert open_uploads(s3)
    assert reshard.clean(s3 / "out", dst_option=s3.options).status == "cancelled"
    assert s3.files("out") == {} and not open_uploads(s3)
