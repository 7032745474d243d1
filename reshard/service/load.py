"""One rank's state dict, straight from the source."""

import logging
from collections.abc import Mapping

import torch

from reshard.engine.driver import choose_device
from reshard.engine.memory import into_memory
from reshard.engine.threads import torch_threads_kept
from reshard.errors import InputError, by_pattern
from reshard.layouts.base import Output
from reshard.options import Loading, PathLike, Running
from reshard.service.reading import open_model, planning
from reshard.service.shaping import lay_out, target_layout
from reshard.tensors.kernels import as_torch
from reshard.tensors.tensor import Tensor

log = logging.getLogger("reshard")


def _state_of(output: Output, rank: int | None) -> Mapping[str, Tensor]:
    count = len(output.ranks)
    if rank is None and count == 1:
        return output.ranks[0]
    if rank is None or not 0 <= rank < count:
        ranks = f"{count} ranks, so rank= takes 0 to {count - 1}" if count > 1 else "only rank 0"
        raise InputError(f"at these sizes the layout has {ranks}; a rank's number is pp_rank * tp + tp_rank")
    return output.ranks[rank]


def load(source: PathLike, options: Loading) -> dict[str, torch.Tensor]:
    with planning():
        target_layout(options)
        device = choose_device(Running(device=options.device), computes=True, on_ray=False)
        output = lay_out(open_model(source, options).model, options, destination="")
        state = _state_of(output, options.rank)
    dropped = output.model.findings.dropped
    for pattern, names in by_pattern(dropped).items():
        log.info("Dropped  %s (%s)", pattern, dropped[names[0]])
    with torch_threads_kept():
        arrays = into_memory(state, int(options.memory), options.workers, device)
    return {name: as_torch(arrays.pop(name), tensor.dtype).to(device) for name, tensor in state.items()}
