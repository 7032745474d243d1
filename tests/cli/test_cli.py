import json
import os
import pty
import subprocess
import sys

import pytest

import reshard
from tests.support.relay import relay

PROMISED = {
    "status",
    "destination",
    "source_bytes",
    "bytes_read",
    "bytes_written",
    "tensors",
    "tasks",
    "stages",
    "seconds",
}
PROMISED |= {"executor", "workers", "dropped"}


@pytest.mark.parametrize(
    "command", ["", "convert", "inspect", "verify", "diff", "moe", "export", "run", "submit", "clean"]
)
def test_help(cli, command):
    assert cli(*command.split(), "--help").stdout.startswith("Usage: reshard")


def test_json_goes_to_stdout_and_messages_to_stderr(cli, tiny, tmp_path):
    result = cli("convert", tiny(), tmp_path, "--tp=2", "--dtype", "BF16", "--json")
    assert json.loads(result.stdout).keys() >= PROMISED
    assert [line.split()[0] for line in result.stderr.splitlines()[:3]] == ["Found", "Writing", "Loads"]
    failure = json.loads(cli("convert", tiny(), tmp_path, "--json", status=2).stdout)
    assert failure["status"] == "failed" and "--overwrite" in failure["error"]
    described = json.loads(cli("inspect", tmp_path, "--json").stdout)
    assert (described["layout"], described["parallel"]["tp"], described["valid_tp"]) == ("ranks", 2, [1, 2, 4])
    assert "model.layers.*.self_attn.q_proj.weight" in cli("inspect", tmp_path).stdout


@pytest.mark.parametrize(("arguments", "cause"), [("convert a b --tq 2", "--tq"), ("convert a", "DST"), ("cut", "cut")])
def test_a_mistake_in_the_command_line_is_reported_as_json_too(cli, arguments, cause):
    failure = json.loads(cli(*arguments.split(), "--json", status=2).stdout)
    assert failure["status"] == "failed" and cause in failure["error"]


def test_a_job_succeeds_with_stdout_closed(tiny, tmp_path):
    command = [sys.executable, "-m", "reshard", "convert", tiny(), tmp_path, "--json"]
    assert subprocess.run(["sh", "-c", '"$@" >&-', "sh", *command], capture_output=True).returncode == 0
    assert reshard.verify(tmp_path).exit_code == 0


@pytest.mark.parametrize("flag", ["--tp=2", "--dtype=fp32"])
def test_moving_or_widening_bytes_imports_nothing_heavy(tiny, tmp_path, flag):
    reshard.convert(tiny(), tmp_path / "in", dtype="bf16")
    command = [sys.executable, "-X", "importtime", "-m", "reshard", "convert", tmp_path / "in", tmp_path / "out", flag]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "numpy" in imported and not imported & {"torch", "ray", "fsspec", "transformers", "yaml"}


def test_a_terminal_gets_a_bar_with_rate_and_time_left(medium, s3, tmp_path):
    terminal, far_end = pty.openpty()
    with relay(s3.options["endpoint_url"], 0.001, 100e6) as slow:
        command = [sys.executable, "-m", "reshard", "convert", s3.upload(medium, "in"), tmp_path]
        env = os.environ | {"AWS_ENDPOINT_URL": slow, "TERM": "xterm", "COLUMNS": "120"}
        with subprocess.Popen(command, stderr=far_end, env=env) as job:
            os.close(far_end)
            shown = b""
            with pytest.raises(OSError):
                while data := os.read(terminal, 4096):
                    shown += data
    assert job.returncode == 0 and all(part in shown.decode() for part in ("━", "B/s", " s left"))
