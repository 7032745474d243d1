"""One rank of a checkpoint, as a state dict."""

from typing import TYPE_CHECKING, Any

from reshard.api.entry import one_path
from reshard.options import Loading, PathLike, validated

if TYPE_CHECKING:
    import torch


@one_path(Loading)
def load(src: PathLike, **options: Any) -> "dict[str, torch.Tensor]":
    """What `convert` would write for one rank, such as `load("s3://b/llama", to="vllm", tp=8, rank=3)`.

    Only that rank's part of the source is read, and nothing is written. `rank` is `pp_rank * tp + tp_rank`.
    Raises `InputError` if the job is refused, and `RunError` if reading or a computation fails.
    """
    from reshard.service.load import load

    return load(src, validated(Loading, options))
