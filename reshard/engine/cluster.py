"""Reaching Ray: the caller's own, a cluster's, or an embedded one that listens on loopback only."""

import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reshard.errors import InputError, RunError
from reshard.storage.location import without_secrets
from reshard.units import MIB

PACKAGE = str(Path(__file__).parents[1])
_CONNECT_TIMEOUT_S = 10
# Ray reads its token once, so every embedded Ray of this process gets the same.
_TOKEN = secrets.token_hex(32)


def cluster_is_given() -> bool:
    """Whether Ray is running here already, this is a Ray job, or the environment names a cluster."""
    running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return running or _in_ray_job() or bool(os.environ.get("RAY_ADDRESS"))


def _in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {key: os.environ.get(key) for key in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is None:
                del os.environ[key]
            else:
                os.environ[key] = value


def require_reachable(address: str, host: str, port: int) -> None:
    """Ray's own clients retry for minutes before they say that nothing listens."""
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise RunError(f"cannot reach the Ray cluster at {without_secrets(address)}: {error}") from None


@contextmanager
def connected(mode: str, cpus: int) -> Iterator[None]:
    """Ray, initialised. `mode` is `local`, `auto` or an address. A Ray that was running is left running."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    if mode == "local":
        settings |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN),
        }
    with ExitStack() as stack:
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            stack.enter_context(environment(settings))
            import ray

            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="rs", dir="/tmp", ignore_cleanup_errors=True))
            stack.callback(ray.shutdown)
            if mode == "local":
                _start_embedded(home, cpus)
            else:
                _join(os.environ.get("RAY_ADDRESS", "auto") if mode == "auto" else mode)
        yield


def _start_embedded(home: str, cpus: int) -> None:
    import ray

    # Without this file in the home folder, Ray probes the clouds' metadata addresses, even with usage stats off.
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    real_home = os.path.expanduser("~")
    with environment({"HOME": home, "RAY_TMPDIR": home}):
        ray.init(
            address="local",
            num_cpus=cpus,
            include_dashboard=False,
            object_store_memory=80 * MIB,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"env_vars": {"HOME": real_home}},
            _node_ip_address="127.0.0.1",
        )


def _join(address: str) -> None:
    import ray

    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address.startswith(("http://", "https://")) and not os.environ.get("RAY_ADDRESS"):
        raise InputError("--ray takes a cluster's host:port; for its dashboard's URL, use `reshard submit --address`")
    if address != "auto" and not port.isdigit():
        raise InputError(f"--ray takes auto, off, local or a cluster's host:port, not {without_secrets(address)!r}")
    if address != "auto":
        require_reachable(address, host.rpartition("/")[2].strip("[]"), int(port))
    # Workers run the driver's own copy of the package. A Ray job has brought it already.
    runtime_env = None if _in_ray_job() else {"py_modules": [PACKAGE], "excludes": ["__pycache__"]}
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, runtime_env=runtime_env)
    except Exception as error:
        raise RunError(f"cannot join the Ray cluster at {without_secrets(address)}: {error}") from error
