"""Running a script on several CPU ranks, in this environment or in DeepSpeed's."""

import os
import subprocess
from pathlib import Path

from tests.support.servers import TOOLS, free_port

ROOT = Path(__file__).parents[2]
DEEPSPEED_PYTHON = TOOLS / "deepspeed/bin/python"
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "PYTHONPATH": str(ROOT)}


def launch(python, module, ranks, *arguments):
    """The module forks its own ranks with `run_ranks`, so that the imports are paid for once."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    command = [python, "-m", module, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | ENVIRONMENT | group, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]


def run_ranks(main):
    import torch.multiprocessing

    def as_rank(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        main()

    torch.multiprocessing.start_processes(as_rank, nprocs=int(os.environ["WORLD_SIZE"]), start_method="fork")
