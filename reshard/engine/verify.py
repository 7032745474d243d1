"""Reading an output again, and comparing it with its manifest."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from reshard.engine.manifest import Manifest
from reshard.engine.threads import default_threads
from reshard.storage.base import File, Store, combined_crc, crc32c
from reshard.storage.stores import concurrently
from reshard.units import MIB

_SHARE_NBYTES = 16 * MIB


def damaged_files(
    store: Store, manifest: Manifest, threads: int | None = None, advance: Callable[[int], None] = lambda nbytes: None
) -> dict[str, str]:
    """What is wrong with each file that is not as the manifest says."""
    found = dict(zip(manifest.files, concurrently(store.stat, manifest.files, store.remote)))
    faults, files = {}, []
    for name, file in found.items():
        if file is None:
            faults[name] = "is missing"
        elif file.size != manifest.files[name][0]:
            faults[name] = f"has {file.size:,} bytes, not {manifest.files[name][0]:,}"
        else:
            files.append(file)
    step, own = _SHARE_NBYTES if store.remote else MIB, threading.local()

    def checksum(share: tuple[File, int]) -> tuple[int, int]:
        file, start = share
        stop, crc = min(file.size, start + _SHARE_NBYTES), 0
        if not hasattr(own, "buffer"):
            own.buffer = memoryview(bytearray(step))
        for offset in range(start, stop, step):
            store.read_into(file, offset, data := own.buffer[: min(step, stop - offset)])
            crc = crc32c(data, crc)
        return crc, stop - start

    shares = [(file, start) for file in files for start in range(0, file.size, _SHARE_NBYTES)]
    spans: dict[str, list[tuple[int, int]]] = {file.name: [] for file in files}
    pool = ThreadPoolExecutor(threads or default_threads(store.remote), thread_name_prefix="reshard-verify")
    try:
        for (file, _), span in zip(shares, pool.map(checksum, shares)):
            spans[file.name].append(span)
            advance(span[1])
    finally:
        pool.shutdown(cancel_futures=True)
    for name, crcs in spans.items():
        if (crc := combined_crc(crcs)) != manifest.files[name][1]:
            faults[name] = f"has the CRC32C {crc:08x}, not {manifest.files[name][1]:08x}"
    return faults
