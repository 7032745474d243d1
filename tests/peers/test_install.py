"""The package as users get it: with only the dependencies that it declares, and far from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.outside import hub_model

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_demos_job_from_a_wheel_and_from_git(tmp_path):
    hub_model(REPO)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    run(sys.executable, "-m", "venv", "venv")
    pip = [tmp_path / "venv/bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints-dev.txt"]
    reshard = tmp_path / "venv/bin/reshard"
    for name, source in {
        "wheel": [*tmp_path.glob("*.whl")],
        "git": ["--force-reinstall", "--no-deps", f"git+file://{ROOT}"],
    }.items():
        run(*pip, *source)
        run(reshard, "convert", f"hf://{REPO}", f"{name}/tp3", "--tp", "3", "--pp", "2", "--ray", "local")
        run(reshard, "convert", f"{name}/tp3", f"{name}/merged")
        assert run(reshard, "diff", f"hf://{REPO}", f"{name}/merged").startswith("Equal")
