"""What every store promises."""

import contextlib
import functools
import os
import random
import shutil
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import reshard
from reshard.errors import InputError, SourceChangedError
from reshard.storage.base import ConflictError, Receipt, Sharing, UploadGoneError, crc32c
from reshard.storage.location import Location
from reshard.storage.stores import open_writable
from reshard.units import MIB
from tests.support import models
from tests.support.relay import relay
from tests.support.servers import Handler, serving_here

every_store = pytest.mark.parametrize("place", ["local", "s3", "gcs", "strict-gcs"], indirect=True)
# The GCS emulator ignores preconditions, and takes no empty object.
strict_stores = pytest.mark.parametrize("place", ["local", "s3", "strict-gcs"], indirect=True)
ODD = "a b=[1]+%41#?é"


@every_store
def test_listing_and_ranges(place):
    store, data = place.store(ODD), bytes(range(256)) * 9 + b"\r"
    assert store.listing() == ({}, []) and store.stat("x") is None and store.get("x") is None
    for name in (ODD, "sub/deep/y"):
        store.put(name, data)
    store.settle([".reshard"])
    files, folders = store.listing()
    assert ({name: file.size for name, file in files.items()}, folders) == ({ODD: len(data)}, ["sub"])
    assert files[ODD] == store.stat(ODD) and store.stat("sub") is None
    assert sorted(file.name for file in store.walk()) == [ODD, "sub/deep/y"]
    for start, nbytes in ((0, 0), (0, 1), (5, 0), (300, 1000), (len(data) - 3, 100), (len(data), 4)):
        assert store.read(files[ODD], start, nbytes) == data[start : start + nbytes]


@strict_stores
def test_an_empty_side_file_travels(place, tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "source")
    (source / "README.md").touch()
    reshard.convert(source, place / "out", dst_option=place.options)
    assert place.files("out")["README.md"] == b""


@strict_stores
def test_reads_are_pinned(place):
    store = place.store("d")
    first = store.put("x", b"old")
    second = store.put("x", b"new", first)
    with pytest.raises(SourceChangedError, match="x changed"):
        store.read(first)
    store.delete(second)
    with pytest.raises(SourceChangedError):
        store.read(second)


@strict_stores
def test_one_of_many_conditional_writes_wins(place):
    store = place.store("d")

    def attempt(replacing, number):
        try:
            return store.put("x", b"%d %r" % (number, bool(replacing)), replacing)
        except ConflictError:
            return None

    with ThreadPoolExecutor(6) as pool:
        [created] = filter(None, pool.map(functools.partial(attempt, None), range(6)))
        [replaced] = filter(None, pool.map(functools.partial(attempt, created), range(6)))
    assert store.stat("x").version == replaced.version


@pytest.mark.parametrize("place", ["local", "strict-gcs"], indirect=True)
def test_a_delete_spares_a_newer_version(place):
    store = place.store("d")
    old = store.put("x", b"old")
    store.put("x", b"new", old)
    store.delete(old)
    assert store.get("x")[0] == b"new"


@every_store
def test_an_upload_appears_whole_from_parts_in_any_order(place):
    store, data = place.store("d"), random.Random(0).randbytes(11 * MIB + 1)
    store.put(".reshard/job.json", b"{}")
    upload, edges = store.begin(f"sub/{ODD}", len(data), ".reshard/1"), [0, 5 * MIB, 11 * MIB, len(data)]
    receipts = [store.put_part(upload, data[edges[n - 1] : edges[n]], n, edges[n - 1]) for n in (3, 1, 2, 1)][:3]
    assert store.stat(upload.name) is None
    assert store.intact(upload, receipts, reread=True) == receipts
    assert store.intact(upload, [receipts[0]._replace(number=4, offset=1)], reread=True) == []
    store.publish(upload, len(data), crc32c(data))
    assert store.get(upload.name)[0] == data


@strict_stores
def test_publishing_never_replaces_a_file(place):
    store = place.store("d")
    store.put("x", b"theirs")
    store.put_part(upload := store.begin("x", 4, ".reshard/1"), b"ours")
    with pytest.raises(ConflictError):
        store.publish(upload, 4, crc32c(b"ours"))
    assert store.get("x")[0] == b"theirs"


@pytest.mark.parametrize("place", ["s3", "gcs", "strict-gcs"], indirect=True)
def test_an_upload_that_lacks_a_part_is_not_published(place):
    store = place.store("d")
    store.put_part(upload := store.begin("x", 5 * MIB + 4, ".reshard/1"), b"last", 2, 5 * MIB)
    with pytest.raises(UploadGoneError):
        store.publish(upload, 5 * MIB + 4, 0)
    assert store.stat("x") is None


@pytest.mark.parametrize("place", ["s3", "strict-gcs"], indirect=True)
@pytest.mark.parametrize("stored_last", [b"right", b"wrong"])
def test_a_part_that_was_stored_again_after_the_check_is_checked_again(place, stored_last):
    store = place.store("d")
    receipt = store.put_part(upload := store.begin("x", 5, ".reshard/1"), b"right")
    assert store.intact(upload, [receipt], reread=False) == [receipt]
    for file in store.walk(".reshard/1"):
        store.delete(file)
    store.put_part(upload, stored_last)
    with pytest.raises(UploadGoneError) if stored_last == b"wrong" else contextlib.nullcontext():
        store.publish(upload, 5, receipt.crc)
    assert place.files("d").get("x") == (b"right" if stored_last == b"right" else None)


@pytest.mark.parametrize("place", ["strict-gcs"], indirect=True)
def test_more_parts_than_one_compose_takes(place):
    store, data = place.store("d"), bytes(range(70))
    upload = store.begin("x", len(data), ".reshard/1")
    for n in range(len(data)):
        store.put_part(upload, data[n : n + 1], n + 1, n)
    store.publish(upload, len(data), crc32c(data))
    assert store.get("x")[0] == data


@every_store
def test_a_job_writes_and_reads_the_same_bytes_on_every_store(place, tiny, tmp_path):
    reshard.convert(tiny(), tmp_path / "local", tp=2)
    reshard.convert(tiny(), place / f"{ODD}/", tp=2, dst_option=place.options)
    assert place.files(ODD) == models.contents(tmp_path / "local", skip=())
    assert reshard.verify(place / ODD, dst_option=place.options).ok
    reshard.convert(place / ODD, tmp_path / "back", src_option=place.options)
    models.assert_same(models.tensors(tmp_path / "back"), models.tensors(tiny()))


@pytest.mark.parametrize("place", ["s3", "gcs", "strict-gcs"], indirect=True)
def test_a_missing_bucket_is_named(place, tiny, tmp_path):
    with pytest.raises(InputError, match="-absent does not exist"):
        reshard.convert(tiny(), f"{place.url}-absent/out", dst_option=place.options)
    with pytest.raises(InputError, match="-absent does not exist"):
        reshard.convert(f"{place.url}-absent/in", tmp_path, src_option=place.options)


def test_missing_or_wrong_credentials_are_named(s3, tiny, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match="no AWS credentials"):
        reshard.convert(tiny(), s3 / "out", dst_option=s3.options)


@pytest.mark.parametrize(
    "option", ["secret=x", "key=x", "token=ya29.x", "SSECustomerKey=x", "endpoint_url=http://u:x@h"]
)
def test_a_secret_is_refused_as_an_option(tiny, option):
    with pytest.raises(InputError, match="holds a secret"):
        reshard.convert(tiny(), "s3://b/out", dst_option=[option])


def test_files_get_the_umask(tiny, tmp_path):
    before = os.umask(0o027)
    try:
        reshard.convert(tiny(), tmp_path / "out")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()} == {0o640}


def test_any_fsspec_url_can_be_read(tiny, tmp_path):
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        for path in tiny().iterdir():
            archive.write(path, f"model/{path.name}")
    reshard.convert("zip://model", tmp_path / "out", tp=2, src_option={"fo": str(tmp_path / "m.zip")})
    assert reshard.diff(tiny(), tmp_path / "out").equal


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_signed_web_url_is_read_and_its_signature_is_not_stored(tiny, tmp_path, honours_ranges):
    class Web(Handler):
        def answer(self, body):
            path, _, query = self.path.partition("?")
            file = Path(f"{tiny()}{path}")
            if query != "signature=hush" or not file.is_file():
                return self.send(404)
            data = file.read_bytes()
            if self.command == "HEAD":
                return self.send(200, length=len(data))
            first, last = map(int, self.headers.get("Range", f"bytes=0-{len(data)}")[6:].split("-"))
            return self.send(206, data[first : last + 1]) if honours_ranges else self.send(200, data)

    with serving_here(Web) as endpoint:
        convert = functools.partial(reshard.convert, f"{endpoint}/model.safetensors?signature=hush", tmp_path)
        if not honours_ranges:
            with pytest.raises(InputError, match=r"asked for \d+ bytes and got"):
                convert()
            return
        assert "hush" not in str(convert().as_dict()) + (tmp_path / "reshard.json").read_text()
    models.assert_same(models.tensors(tmp_path), models.tensors(tiny()))


@pytest.mark.parametrize(("sharing", "syncs"), [(Sharing.HOME, 0), (Sharing.AWAY, 1)])
@pytest.mark.parametrize("seam", [MIB, 2 * MIB - 1])
def test_a_seam_that_another_machine_overwrote_is_noticed(tmp_path, monkeypatch, sharing, syncs, seam):
    store, data, synced = open_writable(Location.parse(tmp_path)), b"x" * MIB, []
    upload = store.begin("file", 3 * MIB, ".reshard/1")
    monkeypatch.setattr(os, "fsync", synced.append)
    with contextlib.closing(store.open_part(upload, MIB, memoryview(b""), sharing)) as writer:
        writer.write(MIB, memoryview(data))
        receipt = writer.finish(Receipt(2, MIB, MIB, crc32c(data)))
    assert len(synced) == syncs and store.intact(upload, [receipt], reread=False) == [receipt]
    with open(tmp_path / upload.token, "r+b") as staged:
        os.pwrite(staged.fileno(), b"\0", seam)
    assert store.intact(upload, [receipt], reread=False) == []


def test_a_later_job_follows_a_changed_endpoint(s3, tiny, monkeypatch):
    source = s3.upload(tiny(), "in")
    for _ in range(2):
        with relay(s3.options["endpoint_url"], 0) as endpoint:
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
            assert reshard.inspect(source).layout == "hf"
