"""Zips whose checksums come last, written in parts to buckets and read back by ranges."""

import zipfile

import pytest

import reshard
from benchmarks.models import llama
from benchmarks.suites.pickled import gptj
from reshard.storage.stores import read
from tests.support import models


@pytest.mark.parametrize(
    ("store", "options"),
    [
        ("s3", {"to": "mesh-jax", "tp": 2}),
        ("gcs", {"to": "gptj-split"}),
        ("s3", {"to": "picotron", "tp": 2, "set": {"lr": 1}}),
        ("gcs", {"to": "picotron", "pp": 2, "set": {"lr": 1}}),
    ],
    ids=lambda value: value if isinstance(value, str) else value["to"],
)
def test_a_bucket_gets_the_same_bytes_as_a_disk(request, tmp_path, store, options):
    bucket, hf = request.getfixturevalue(store), tmp_path / "hf"
    if options["to"] == "picotron":
        llama(hf, 2, hidden=256, ffn=64, vocab=24_000)
    else:
        gptj(hf, 1, hidden=256, vocab=24_000, positions=8)
    reshard.convert(hf, tmp_path / "disk", memory="12MiB", **options)
    reshard.convert(hf, bucket / "out", dst_option=bucket.options, memory="32MiB", **options)
    for name, data in models.contents(tmp_path / "disk").items():
        folder, _, file = name.rpartition("/")
        home = bucket.store(f"out/{folder}".rstrip("/"))
        assert read(home.stat(file)) == data, name
        assert name == "config.json" or zipfile.ZipFile(tmp_path / "disk" / name).testzip() is None
    reshard.convert(bucket / "out", tmp_path / "back", src_option=bucket.options)
    models.assert_same(models.tensors(tmp_path / "back"), models.tensors(hf))
