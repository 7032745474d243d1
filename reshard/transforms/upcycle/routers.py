"""Router weights: random, or pointing at what the base model makes of each expert's prompts."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from reshard.errors import ValuesError
from reshard.families.model import Model
from reshard.families.schema import EMBED
from reshard.tensors.dtypes import DType
from reshard.tensors.noise import noisy
from reshard.tensors.sources import Array, Prepared
from reshard.tensors.tensor import Tensor, concat, stack
from reshard.transforms.upcycle.recipe import GateMode
from reshard.transforms.upcycle.tokens import Batch, Contrast

log = logging.getLogger("reshard")

_WELL_CONDITIONED = 5


def random_routers(base: Model, rows: int, mode: GateMode, dtype: DType, seed: int) -> Tensor:
    """[layers, rows, hidden]."""
    hidden = base.sizes["hidden"].count
    zeros = Tensor.zeros(dtype, (rows, hidden))
    names = [f"router {layer}" for layer in range(base.sizes["layers"].count)]
    if mode == "random":
        return stack([noisy(name, zeros, 1.0, seed) for name in names])
    return stack([noisy(name, zeros, hidden**-0.5, seed, "uniform") for name in names])


def prompt_routers(base: Model, contrasts: Sequence[Contrast], mode: GateMode, dtype: DType) -> Tensor:
    """[layers, rows, hidden]."""
    routers = Tensor.of(PromptRouters(base, contrasts, mode, dtype))
    return routers.select(0, 0).expand(0, base.sizes["layers"].count) if mode == "cheap_embed" else routers


class PromptRouters(Prepared):
    """Each row is the unit vector from a summary of the negative prompts to one of the positive prompts."""

    def __init__(self, base: Model, contrasts: Sequence[Contrast], mode: GateMode, dtype: DType) -> None:
        assert base.family is not None
        layers = 1 if mode == "cheap_embed" else base.sizes["layers"].count
        super().__init__("routers", dtype, (layers, len(contrasts), base.sizes["hidden"].count))
        self.contrasts, self.mode = contrasts, mode
        self.batches: list[Batch] = [batch for contrast in contrasts for batch in contrast if batch]
        self.tokens = sorted({token for batch in self.batches for ids in batch.prompts for token in (*ids, batch.pad)})
        self.embeddings = concat([base.tensors[EMBED].narrow(0, token, token + 1) for token in self.tokens])
        self.config = {**base.config, "model_type": base.family.name}
        # A router sees what enters its layer, so the last layer never runs.
        self.weights = {
            base.family.name_of(slot): tensor
            for slot, tensor in base.tensors.items()
            if slot.layer is not None and slot.layer < layers - 1
        }

    def inputs(self) -> Sequence[Tensor]:
        return [self.embeddings, *self.weights.values()]

    def prepare(self, fetch: Callable[[Tensor], Array], device: str) -> Array:
        import torch
        from torch.nn.functional import normalize

        from reshard.tensors import kernels

        embeddings = kernels.as_torch(fetch(self.embeddings), self.embeddings.dtype).float()
        row_of = {token: row for row, token in enumerate(self.tokens)}
        batches = [Batch([[row_of[t] for t in ids] for ids in b.prompts], row_of[b.pad]) for b in self.batches]
        if self.mode == "cheap_embed":
            sums = [embeddings[[row for rows in batch.prompts for row in rows]].sum(0) for batch in batches]
            summaries = normalize(torch.stack(sums), dim=-1, eps=1e-8)[None]
        else:
            from reshard.transforms.upcycle.forward import hidden_summaries

            averaged = self.mode == "hidden_avg"
            summaries = hidden_summaries(self.config, self.weights, fetch, embeddings, batches, averaged, device)
        each = iter(summaries.unbind(1))
        rows = [next(each) - (next(each) if contrast.negative else 0) for contrast in self.contrasts]
        routers = normalize(torch.stack(rows, 1), dim=-1, eps=1e-8)
        _judge(routers.float().numpy())
        return kernels.as_array(routers.to(kernels.torch_dtype(self.dtype)))


def _judge(routers: Array) -> None:
    if not np.isfinite(routers).all():
        raise ValuesError("base_model gives values that are not finite on the prompts; check its weights")
    if poor := int((~(np.linalg.cond(routers) <= _WELL_CONDITIONED)).sum()):
        where = "every layer" if poor == len(routers) else f"{poor} of {len(routers)} layers"
        log.warning("Note     in %s the router's rows are alike; prompts that differ more would route better", where)
