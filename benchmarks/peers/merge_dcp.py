"""PyTorch's own mergers: `merge_dcp.py dcp|safetensors SRC OUT`, where OUT is a new folder."""

import os
import sys
from pathlib import Path

kind, source, out = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
out.mkdir()
if kind == "dcp":
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(source, out / "model.pt")
else:
    from safetensors import safe_open
    from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

    names = safe_open(min(source.glob("*.safetensors")), "pt").keys()
    # Its threads work on different output files, so it gets a file for each core.
    cores = len(os.sched_getaffinity(0))
    consolidate_safetensors_files(str(source), str(out), {name: 1 + n % cores for n, name in enumerate(names)}, cores)
