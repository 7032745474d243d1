"""The base model's forward pass over prompts, with its weights streamed. Importing this imports transformers."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from reshard.families.schema import Config
from reshard.tensors.kernels import as_torch
from reshard.tensors.sources import Array
from reshard.tensors.tensor import Tensor
from reshard.transforms.upcycle.tokens import Batch
from reshard.units import MIB

Fetch = Callable[[Tensor], Array]

_FETCHED_NBYTES = 16 * MIB
# Each block of rows is multiplied by one thread, so the sums do not depend on how many threads there are.
_BLOCK_ROWS = 256
_MOST_THREADS = 16


class _StreamedLinear(torch.nn.Module):
    """Holds a few rows of its matrix at a time, and multiplies only the positions that are `live`."""

    def __init__(
        self, weight: Tensor, bias: torch.Tensor | None, live: torch.Tensor, fetch: Fetch, pool: Executor
    ) -> None:
        super().__init__()
        self.matrix, self.offset, self.live, self.fetch, self.pool = weight, bias, live, fetch, pool

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        (rows, columns), dtype, inputs = self.matrix.shape, self.matrix.dtype, states[self.live]
        step = max(1, _FETCHED_NBYTES // (columns * dtype.itemsize * _BLOCK_ROWS)) * _BLOCK_ROWS
        outputs = states.new_zeros((*states.shape[:-1], rows))

        def multiply(start: int, block: Array) -> None:
            weight = as_torch(block, dtype).to(inputs.device).float()
            outputs[..., start : start + len(block)][self.live] = inputs @ weight.T

        for start in range(0, rows, step):
            fetched = self.fetch(self.matrix.narrow(0, start, min(rows, start + step)))
            edges = range(0, len(fetched), _BLOCK_ROWS)
            blocks = [fetched[edge : edge + _BLOCK_ROWS] for edge in edges]
            list(self.pool.map(multiply, [start + edge for edge in edges], blocks))
        return outputs if self.offset is None else outputs.add_(self.offset)


def _streamed_model(
    config: Config, weights: Mapping[str, Tensor], fetch: Fetch, pool: Executor, real: torch.Tensor, live: torch.Tensor
) -> Any:
    """transformers' own model, without its last layer and final norm. Only its vectors are in memory."""
    settings = AutoConfig.for_model(**{key: value for key, value in config.items() if key != "auto_map"})
    with torch.device("meta"):
        model = AutoModel.from_config(settings, attn_implementation="sdpa", trust_remote_code=False).eval()
    del model.layers[-1]
    model.norm, model.rotary_emb = torch.nn.Identity(), type(model.rotary_emb)(settings).to(real.device)
    vectors = {
        name: as_torch(fetch(tensor), tensor.dtype).to(real.device, torch.float32)
        for name, tensor in weights.items()
        if tensor.ndim == 1
    }
    for name, module in list(model.layers.named_modules(prefix="model.layers")):
        if (weight := weights.get(f"{name}.weight")) and weight.ndim == 1:
            module.weight = torch.nn.Parameter(vectors[f"{name}.weight"], requires_grad=False)
        elif weight:
            # Padding attends to nothing. What an attention kernel makes of that varies, so it is left as zero.
            positions = real if name.endswith("o_proj") else live
            linear = _StreamedLinear(weight, vectors.get(f"{name}.bias"), positions, fetch, pool)
            model.set_submodule(name.removeprefix("model."), linear)
    return model


def hidden_summaries(
    config: Config,
    weights: Mapping[str, Tensor],
    fetch: Fetch,
    embeddings: torch.Tensor,
    batches: Sequence[Batch],
    averaged: bool,
    device: str,
) -> torch.Tensor:
    """[layers, batches, hidden]: the stream that enters each layer, as a mean over each batch's prompts.

    It is taken at the last position, or `averaged` over all of them, the batch's padding included. All batches run as
    one, so every weight is read once. Their tokens are rows of `embeddings`.
    """
    length = max(batch.length for batch in batches)
    prompts = [(ids, batch) for batch in batches for ids in batch.prompts]
    tokens = torch.tensor([[batch.pad] * (length - len(ids)) + list(ids) for ids, batch in prompts])
    from_end = torch.arange(length, 0, -1, device=device)
    real = torch.stack([from_end <= len(ids) for ids, _ in prompts])
    live = torch.stack([from_end <= batch.length for _, batch in prompts]) if averaged else real
    summaries = []

    def summarise(states: torch.Tensor) -> None:
        pooled = (states * live[..., None]).sum(1) / live.sum(1, keepdim=True) if averaged else states[:, -1]
        summaries.append(torch.stack([part.mean(0) for part in pooled.split([len(b.prompts) for b in batches])]).cpu())

    threads = min(_MOST_THREADS, os.cpu_count() or 1) if device == "cpu" else 1
    with ThreadPoolExecutor(threads, thread_name_prefix="reshard-routers") as pool, torch.no_grad():
        model = _streamed_model(config, weights, fetch, pool, real, live)
        for layer in model.layers:
            layer.register_forward_hook(lambda layer, inputs, states: summarise(states))
        states = embeddings[tokens].to(device)
        summarise(states)
        model(inputs_embeds=states, attention_mask=real, use_cache=False)
    return torch.stack(summaries)
