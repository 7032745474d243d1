"""Dense models to a mixture of experts."""

from typing import Any

from reshard.api.entry import two_paths
from reshard.options import PathLike
from reshard.service.mergekit_flags import MoeOptions, moe_options
from reshard.service.reports import Report


@two_paths(MoeOptions)
def moe(config: PathLike, dst: PathLike, /, **options: Any) -> Report:
    """Make the mixture of experts that a mergekit-moe config describes, such as `moe("moe.yml", "out", tp=8, ep=8)`.

    It takes the options of `convert`, and mergekit-moe's flags.
    """
    from reshard.service.moe import moe

    return moe(config, dst, moe_options(options))
