"""On 4 ranks: save real FSDP checkpoints of every kind below a folder, and load the one that reshard wrote there.

Each `<kind>/` gets `dcp/` and `ranks/`, and the whole weights as `full_tensor()` gives them in `hf/`.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.peers.launching import run_ranks
from tests.peers.training_kinds import LLAMA, MOE
from tests.support import models


def sharded(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model, mesh):
    plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"} | {"self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    parallelize_module(model, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate())})
    return model


def whole(model):
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in model.state_dict().items()}


def save(folder, state, others, answer, config):
    dcp.save({"model": state, **others}, checkpoint_id=folder / "dcp")
    (folder / "ranks").mkdir(exist_ok=True)
    torch.save(state, folder / f"ranks/model_world_size_4_rank_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        models.write(folder / "hf", answer, config.to_dict() | {"architectures": ["ForCausalLM"]})


def step_and_save(folder, model):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    state, optimizer_state = get_state_dict(model, optimizer)
    save(folder, state, {"opt": optimizer_state, "step": 1}, whole(model), model.config)
    return state


def main():
    root = Path(sys.argv[1])
    dist.init_process_group("gloo")
    line = init_device_mesh("cpu", (4,), mesh_dim_names=("fsdp",))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    state = step_and_save(root / "fsdp2", sharded(models.build("llama", LLAMA), line))
    dcp.save({"model": state}, checkpoint_id=root / "fsdp2/uncoordinated", use_collectives=False)
    step_and_save(root / "hsdp", sharded(models.build("qwen2", LLAMA | {"tie_word_embeddings": True}), grid))
    step_and_save(root / "tp", sharded(tensor_parallel(models.build("llama", LLAMA), grid["tp"]), grid["dp"]))
    step_and_save(root / "moe", sharded(models.build("qwen3_moe", MOE, torch.bfloat16), line))

    for kind, options in {"fsdp1": {}, "fsdp1-mesh": {"device_mesh": line}}.items():
        model = models.build("llama", LLAMA)
        answer = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
        with FullyShardedDataParallel.state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT):
            save(root / kind, wrapped.state_dict(), {}, answer, model.config)

    model = sharded(tensor_parallel(models.build("llama", LLAMA, seed=1), grid["tp"]), grid["dp"])
    dcp.load({"model": get_model_state_dict(model)}, checkpoint_id=root / "ours")
    loaded = whole(model)
    if dist.get_rank() == 0:
        models.write(root / "loaded", loaded)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_ranks(main)
