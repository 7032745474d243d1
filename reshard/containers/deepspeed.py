"""What DeepSpeed's model files, optimizer files and Universal parameter files hold."""

from typing import Any

from reshard.containers.pickles import Call
from reshard.containers.records import counts
from reshard.containers.torch_files import TorchFile, plain_tensor
from reshard.errors import InputError
from reshard.storage.base import File
from reshard.storage.stores import concurrently, read
from reshard.tensors.boxes import Shape
from reshard.tensors.sources import Stored


def _shapes(listed: Any) -> dict[str, Shape]:
    return {str(name): counts(shape) for name, shape in (listed or {}).items()}


def _view(value: Any) -> tuple[Any, ...] | None:
    """The same for two tensors that are the same elements of one storage."""
    call = plain_tensor(value)
    return (call.args[0].id[2], *call.args[1:4]) if call and 0 not in call.args[2] else None


class ModelFile:
    """`groups` has the trained parameters in the order of the flat vectors, and `aliases` the owner of each tied name.

    `module` is the state dict in the training dtype, still pickled. At stage 3 only its buffers have elements.
    """

    def __init__(self, file: File) -> None:
        self.saved = TorchFile(file)
        value = self.saved.value
        if value.get("ds_autoep_layers"):
            raise InputError(f"{file.shown} was saved with AutoEP, whose experts reshard does not read")
        groups = value.get("param_shapes") or []
        self.groups = [_shapes(group) for group in ([groups] if isinstance(groups, dict) else groups)]
        self.module: dict[str, Any] = {str(name): item for name, item in value["module"].items()}
        self.buffers = set(map(str, value.get("buffer_names") or ()))
        self.frozen = _shapes(value.get("frozen_param_shapes"))
        self._fragments = {name: value["frozen_param_fragments"][name] for name in self.frozen}
        self.step, self.ranks, self.model_ranks = counts(
            [value.get("global_steps", 0), value["dp_world_size"], value.get("mp_world_size", 1)]
        )
        trained = {_view(self.module.get(name)): name for group in self.groups for name in group}
        views = {name: view for name, item in self.module.items() if (view := _view(item))}
        self.aliases = {str(alias): str(owner) for alias, owner in dict(value.get("shared_params") or {}).items()}
        self.aliases |= {name: trained[view] for name, view in views.items() if trained.get(view, name) != name}

    def frozen_parts(self) -> dict[str, Stored]:
        """At stage 3, this rank's vector of each frozen parameter."""
        remote = bool(self.saved.file.location.scheme)
        return dict(zip(self._fragments, concurrently(self.saved.stored, self._fragments.values(), remote)))


class OptimizerFile:
    """One rank's master weights, a vector for each group. `state` names the rest, which is never read."""

    def __init__(self, file: File) -> None:
        saved = TorchFile(file)
        value = saved.value["optimizer_state_dict"]
        self.is_stage_3 = "fp32_flat_groups" in value
        vectors = value["fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"]
        if not all(map(plain_tensor, vectors)):
            raise InputError(f"{file.shown} lacks its master weights; were they offloaded to NVMe?")
        self.vectors = [saved.stored(vector) for vector in vectors]
        self.gaps = [counts(gaps) for gaps in value.get("param_alignment_paddings") or ()]
        count = value["partition_count"]
        self.ranks = max(counts(count if isinstance(count, list) else [count]))
        inner = value.get("optimizer_state_dict") or value.get("base_optimizer_state") or {}
        states = inner.get("state", {}) if isinstance(inner, dict) else dict(enumerate(inner))
        self.state = [f"optimizer.state.{group}.{kind}" for group, state in states.items() for kind in state]
        self.step = _step(saved, next((state.get("step") for state in states.values()), None))


def _step(saved: TorchFile, step: Any) -> Any:
    """The optimizer's count of steps, in some form that is equal on the ranks of one save."""
    if not isinstance(step, Call):
        return step
    array = saved.stored(step)
    return read(array.file, array.byte_offset, array.dtype.itemsize)


def universal_parameter(file: File) -> Stored:
    """Whole, or flat if it was converted from stage 3."""
    saved = TorchFile(file)
    return saved.stored(saved.value["param"] if isinstance(saved.value, dict) else saved.value)
