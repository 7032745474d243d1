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
        (rows, columns), dtype, inputs = self.matrix.shape, self.matrix.dtype, states[self.live].float()
        step = max(1, _FETCHED_NBYTES // (columns * dtype.itemsize * _BLOCK_ROWS)) * _BLOCK_ROWS
        outputs = states.new_zeros((*states.shape[:-1], rows))

        def multiply(start: int, block: Array) -> None:
            # The sums are in F32, as a BF16 kernel's are; on most CPUs such a kernel is far slower.
            held, weight = slice(start, start + len(block)), as_torch(block, dtype).to(states).float()
            product = torch.nn.functional.linear(
                inputs, weight, None if self.offset is None else self.offset[held].float()
            )
            outputs[..., held][self.live] = product.to(states)

        for start in range(0, rows, step):
            fetched = self.fetch(self.matrix.narrow(0, start, min(rows, start + step)))
            edges = range(0, len(fetched), _BLOCK_ROWS)
            blocks = [fetched[edge : edge + _BLOCK_ROWS] for edge in edges]
            list(self.pool.map(multiply, [start + edge for edge in edges], blocks))
        return outputs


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
        name: as_torch(fetch(tensor), tensor.dtype).to(real.device, torch.bfloat16)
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
    one, so every weight is read once. Their tokens are rows of `embeddings`. Values are rounded to BF16 where
    mergekit's are: in a trained model, routers from an F32 pass are measurably other ones.
    """
    length = max(batch.length for batch in batches)
    prompts = [(ids, batch) for batch in batches for ids in batch.prompts]
    tokens = torch.tensor([[batch.pad] * (length - len(ids)) + list(ids) for ids, batch in prompts])
    from_end = torch.arange(length, 0, -1, device=device)
    real = torch.stack([from_end <= len(ids) for ids, _ in prompts])
    live = torch.stack([from_end <= batch.length for _, batch in prompts]) if averaged else real
    positions = torch.stack([(batch.length - from_end).clamp(min=0) for _, batch in prompts])
    summaries = []

    def summarise(states: torch.Tensor) -> None:
        parts = zip(batches, states.split([len(batch.prompts) for batch in batches]))
        pooled = [part[:, -batch.length :].sum(1) / batch.length if averaged else part[:, -1] for batch, part in parts]
        summaries.append(torch.stack([vectors.sum(0) / len(vectors) for vectors in pooled]).cpu())

    threads = min(_MOST_THREADS, os.cpu_count() or 1) if device == "cpu" else 1
    with ThreadPoolExecutor(threads, thread_name_prefix="reshard-routers") as pool, torch.no_grad():
        model = _streamed_model(config, weights, fetch, pool, real, live)
        for layer in model.layers:
            layer.register_forward_hook(lambda layer, inputs, states: summarise(states))
        states = embeddings[tokens].to(device, torch.bfloat16)
        summarise(states)
        model(inputs_embeds=states, attention_mask=real, position_ids=positions, use_cache=False)
    return torch.stack(summaries)
