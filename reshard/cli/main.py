"""The program's entry point."""

import gc
import json
import os
import sys
from contextlib import suppress

from reshard.collector import collector_paused


def main() -> None:
    # Start-up counts in a job of a second. reshard uses no BLAS thread pool and no pydantic plugin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    with collector_paused():
        from reshard.cli import commands, flags, moe  # noqa: F401
        from reshard.storage.location import without_secrets
    try:
        flags.app(prog_name="reshard")
    except SystemExit as end:
        with suppress(BrokenPipeError):
            # A mistake in the command line itself ends here, before any command has run.
            if "--json" in sys.argv and (message := getattr(end.__context__, "format_message", None)):
                print(json.dumps({"status": "failed", "error": without_secrets(message())}))
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
        # Tearing torch or a cloud client down takes as long as a small job. Ray needs its exit handlers.
        if "ray" not in sys.modules and isinstance(end.code, int):
            os._exit(end.code)
        gc.freeze()
        raise
