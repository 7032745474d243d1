"""Train briefly with the real DeepSpeed and save a checkpoint of every kind below a folder.

Each `<kind>/` gets `run/`, and in `hf/` the weights as DeepSpeed's own tools give them.
"""

import argparse
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from tests.peers.launching import run_ranks
from tests.peers.training_kinds import FROZEN, LLAMA, UNIVERSAL, ZERO_KINDS
from tests.support import models


def join():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    deepspeed.init_distributed("gloo")


def train(model, zero, settings):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == ndim]} for ndim in (2, 1)]
    buckets = {"reduce_bucket_size": 1_000_000, "allgather_bucket_size": 1_000_000}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": buckets | zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config | settings)
    tokens = torch.arange(4)[None] + dist.get_rank()
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    return engine


def answer(engine, run):
    """`zero_to_fp32.py` refuses the optimizer that accumulates in F32, which is asked directly."""
    if type(engine.optimizer).__name__ == "BF16_Optimizer":
        trained = [(name, p) for name, p in engine.module.named_parameters() if p.requires_grad]
        return {name: deepspeed.utils.safe_get_full_fp32_param(p) for name, p in trained}
    return get_fp32_state_dict_from_zero_checkpoint(run) if dist.get_rank() == 0 else {}


def to_universal(folder):
    workers = {"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False}
    paths = {"input_folder": str(folder / "run/global_step1"), "output_folder": str(folder / "universal/converted")}
    ds_to_universal.main(argparse.Namespace(**workers, **paths, strict=True, inject_missing_state=True))


def main():
    join()
    for kind, (zero, settings, tied) in ZERO_KINDS.items():
        folder, model = Path(sys.argv[1]) / kind, models.build("llama", LLAMA | {"tie_word_embeddings": tied}).train()
        frozen = {name: model.get_parameter(name).requires_grad_(False).bfloat16().float() for name in FROZEN}
        engine = train(model, zero, settings)
        engine.save_checkpoint(folder / "run")
        dist.barrier()
        state = {name: t.detach().float() for name, t in answer(engine, folder / "run").items()} | frozen
        if dist.get_rank() == 0:
            state = {name: t for name, t in state.items() if not (tied and name == "lm_head.weight")}
            models.write(folder / "hf", state, model.config.to_dict())
    dist.barrier()


if __name__ == "__main__":
    run_ranks(main)
    for name in UNIVERSAL:
        to_universal(Path(sys.argv[1]) / name)
