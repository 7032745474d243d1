import functools
import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers
from tests.support.isolation import isolate
from tests.support.strict_gcs import strict_gcs

isolate()
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama", dtype="bfloat16", vocab_size=96)` is the folder of a tiny model. Do not change it."""

    @functools.cache
    def make(model_type="llama", dtype="float32", **changes):
        import torch

        from tests.support import models

        folder = tmp_path_factory.mktemp(model_type)
        models.build(model_type, models.CONFIGS[model_type] | changes, getattr(torch, dtype)).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """MinIO where it is installed, and otherwise moto."""
    use_minio = servers.minio_program() and os.environ.get("RESHARD_TEST_S3") != "moto"
    assert use_minio or os.environ.get("RESHARD_TEST_S3") != "minio", "MinIO is not installed"
    with servers.minio(tmp_path_factory.mktemp("minio")) if use_minio else servers.moto() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def gcs_endpoint():
    with servers.gcs_emulator() as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    return servers.new_s3_bucket(s3_endpoint)


@pytest.fixture
def gcs(gcs_endpoint):
    return servers.new_gcs_bucket(gcs_endpoint)


@pytest.fixture(scope="session")
def strict_gcs_endpoint():
    with strict_gcs() as endpoint:
        yield endpoint


@pytest.fixture
def place(request, tmp_path):
    """An empty place on the store that the test is parametrised with, indirectly."""
    if request.param == "local":
        return servers.Bucket(str(tmp_path / "store"), {})
    if request.param == "strict-gcs":
        return servers.new_gcs_bucket(request.getfixturevalue("strict_gcs_endpoint"))
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def medium(tmp_path_factory):
    """A Llama of 170 MB: enough for many tasks and parts."""
    from benchmarks.models import llama

    return llama(tmp_path_factory.mktemp("medium") / "model", 6, hidden=1024, ffn=3072, heads=8, kv_heads=4, vocab=4001)


@pytest.fixture
def cli():
    """Run the real command line in a process of its own, and check its exit status."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "reshard", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run
