"""Keeping Ray and the cloud clients on this machine. Call `isolate` before importing any of them."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def isolate():
    home = Path(tempfile.mkdtemp(prefix="rs", dir="/tmp"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file, Ray's dashboard probes the clouds' metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    for name in [name for name in os.environ if name.startswith("AWS_") or name == "RAY_ADDRESS"]:
        del os.environ[name]
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_AUTH_TOKEN=os.urandom(16).hex(),
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="testkey",
        AWS_SECRET_ACCESS_KEY="testsecret123",
        AWS_DEFAULT_REGION="us-east-1",
        NO_GCE_CHECK="true",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        GCSFS_NO_TELEMETRY="1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        GLOO_SOCKET_IFNAME="lo",
    )
