"""On several ranks, save a Hugging Face model as a trainer does: `save_sharded MODEL OUT fsdp|verl|zero`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaForCausalLM

from tests.peers.launching import run_ranks

source, out, trainer = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]


def _fsdp_state() -> dict[str, torch.Tensor]:
    from torch.distributed.device_mesh import init_device_mesh

    from tests.peers.fsdp_ranks import sharded

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return sharded(LlamaForCausalLM.from_pretrained(source), mesh).state_dict()


def verl() -> None:
    state = _fsdp_state()
    (out / "dtensor").mkdir(exist_ok=True)
    torch.save(state, out / f"dtensor/model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")


def fsdp() -> None:
    """With no optimizer, which `dcp_to_torch_save` would load and write too."""
    import torch.distributed.checkpoint as dcp

    state = _fsdp_state()
    dcp.save({"model": state}, checkpoint_id=out / "dcp")
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(out / "safetensors"), save_distributed=True))


def zero() -> None:
    from tests.peers.zero_ranks import join, train

    join()
    for stage in (2, 3):
        engine = train(LlamaForCausalLM.from_pretrained(source, dtype=torch.bfloat16), {"stage": stage}, {})
        engine.save_checkpoint(out / f"zero{stage}")
        engine.destroy()


run_ranks({"fsdp": fsdp, "verl": verl, "zero": zero}[trainer])
