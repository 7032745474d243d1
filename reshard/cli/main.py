"""The program's entry point."""

import gc
import os


def main() -> None:
    # Start-up counts in a job of a second. reshard uses no BLAS thread pool and no pydantic plugin, and imports make
    # no garbage.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    gc.disable()
    from reshard.cli import commands, flags, moe  # noqa: F401

    gc.freeze()
    gc.enable()
    try:
        flags.app(prog_name="reshard")
    finally:
        gc.freeze()
