"""Running a command as a Ray job, through the Jobs API."""

import json
import logging
import os
import re
import shlex
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests

from reshard.engine.cluster import PACKAGE, environment, require_reachable
from reshard.errors import InputError, RunError, suggestion
from reshard.options import Submitting
from reshard.service.job_file import JobFile
from reshard.service.reports import RESULT_MARK, SUBMITTED, Submission
from reshard.service.yaml_files import parse_yaml
from reshard.storage.folder import open_path, read_text
from reshard.storage.location import refuse_secrets, without_secrets

T = TypeVar("T")

log = logging.getLogger("reshard")

COMMANDS = ("convert", "inspect", "verify", "diff", "moe", "export", "run", "clean")
_CALL_TIMEOUT_S = 60
_POLL_EVERY_S = 0.5


def _refuse_credentials(text: str, where: str) -> None:
    if without_secrets(text) != text:
        raise InputError(
            f"{where} holds a URL with user info or a query, which the cluster would log; use its own credentials"
        )


def _carried(arguments: Sequence[str], folder: Path) -> list[str]:
    """The arguments for the cluster. A local job file or MoE config is checked here, and copied into `folder`."""
    if not arguments or arguments[0] not in COMMANDS:
        raise InputError(f"submit needs a command to run{suggestion(''.join(arguments[:1]), COMMANDS)}")
    remote = list(arguments)
    for position, (previous, argument) in enumerate(zip(["", *arguments], arguments)):
        _refuse_credentials(argument, "an argument")
        if pair := re.fullmatch(
            r"--(?:src|dst)-option[= ](.*?)=(.*)", argument if argument[:2] == "--" else f"{previous} {argument}"
        ):
            refuse_secrets({pair[1]: pair[2]})
        if (argument.lower().endswith((".yml", ".yaml")) or previous == arguments[0] == "run") and os.path.isfile(
            argument
        ):
            home, name = open_path(argument)
            text = read_text(home.need(name or ""))
            _refuse_credentials(re.sub(r"(?m)(^|\s)#.*", "", text), argument)
            if arguments[0] == "run" and previous != "--config":
                parse_yaml(text, JobFile, argument)
            remote[position] = f"./{position}-{name}"
            (folder / remote[position]).write_text(text, encoding="utf-8")
    return remote


def _requirements() -> list[str]:
    """The package's dependencies, less those that a cluster's image must bring."""
    required = [line for line in metadata.requires("reshard") or () if "extra ==" not in line]
    return [line for line in required if not re.match(r"(ray|torch)\b", line)]


class _Cluster:
    """Ray's client sets no timeouts, so each call runs on a thread that can be left behind."""

    def __init__(self, address: str) -> None:
        from ray.job_submission import JobSubmissionClient

        self.address = address if "://" in address else f"http://{address}"
        _refuse_credentials(self.address, "--address")
        try:
            url = urlsplit(self.address)
            host, port = url.hostname or "", url.port or {"http": 80, "https": 443}[url.scheme]
        except (ValueError, KeyError):
            raise InputError(
                f"--address takes the URL of Ray's dashboard, such as http://head:8265, not {address!r}"
            ) from None
        require_reachable(self.address, host, port)
        with environment({"RAY_API_SERVER_ADDRESS": self.address}):
            self.client = self.call(lambda: JobSubmissionClient(self.address))

    def call(self, request: Callable[[], T], patience_s: float = 0) -> T:
        """A call that fails for want of a connection is tried again for `patience_s`."""
        deadline = time.monotonic() + patience_s
        while True:
            try:
                return _within(request, _CALL_TIMEOUT_S)
            except Exception as error:
                text = without_secrets(str(error)) or "no answer"
                if re.search(r"(?i)\b40[13]\b|unauthorized|forbidden|authentication", text):
                    raise RunError(
                        f"the cluster at {self.address} refused the token; set RAY_AUTH_TOKEN to its own"
                    ) from None
                passing = isinstance(error, OSError | requests.RequestException) or re.search(r"status code 50\d", text)
                if not passing or time.monotonic() > deadline:
                    raise RunError(f"the Ray Jobs API at {self.address} failed: {text}") from None
                log.info("Lost the cluster; trying again.")
                time.sleep(2)


def _within(request: Callable[[], T], timeout_s: float) -> T:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(timeout_s)


def submit(arguments: Sequence[str], options: Submitting) -> Submission:
    job = f"reshard-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    with tempfile.TemporaryDirectory() as folder:
        entrypoint = shlex.join(["python", "-m", "reshard", *_carried(arguments, Path(folder))])
        runtime_env: dict[str, Any] = {
            "py_modules": [PACKAGE],
            "excludes": ["__pycache__"],
            "env_vars": {SUBMITTED: "1"},
        }
        runtime_env |= {"working_dir": folder} if os.listdir(folder) else {}
        runtime_env |= {"pip": _requirements()} if options.install else {}
        cluster = _Cluster(options.address)
        logging.getLogger("ray").setLevel(logging.ERROR)
        cluster.call(
            lambda: cluster.client.submit_job(entrypoint=entrypoint, submission_id=job, runtime_env=runtime_env)
        )
    if options.no_wait:
        return Submission("submitted", job, 0, f"Submitted {job}.", {})
    log.info("Submitted %s. It goes on if this command is stopped.", job)
    return _follow(cluster, job)


def _follow(cluster: _Cluster, job: str) -> Submission:
    patience_s, shown, result = float(os.environ.get("RESHARD_RECONNECT_TIMEOUT", "300")), 0, None
    while True:
        info = cluster.call(lambda: cluster.client.get_job_info(job), patience_s)
        lines = cluster.call(lambda: cluster.client.get_job_logs(job), patience_s).split("\n")[:-1]
        for line in lines[shown:]:
            if line.startswith(RESULT_MARK):
                result = json.loads(line.removeprefix(RESULT_MARK))
            else:
                log.info("%s", line)
        shown = max(shown, len(lines))
        if info.status.is_terminal():
            break
        time.sleep(_POLL_EVERY_S)
    if result is None and info.status != "SUCCEEDED":
        hint = "; --install brings the dependencies that the cluster lacks" * any(
            "ModuleNotFound" in line for line in lines
        )
        raise RunError(
            f"the job {job} ended as {info.status} with no report{hint}: {(info.message or '').partition(', last')[0]}"
        )
    result = result or {"exit_code": 0, "text": "", "report": {}}
    return Submission(
        result["report"].get("status", "done"), job, result["exit_code"], result["text"], result["report"]
    )
