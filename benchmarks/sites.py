"""The stores that a benchmark runs on, each with its plain copy."""

import os
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from benchmarks.buckets import BUCKET, Minio
from benchmarks.harness import remove
from benchmarks.peers.copy_objects import copy

# A job runs this often and a copy twice as often; the best times count.
TRIES = 2


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


class Site(ABC):
    """Holds one checkpoint at `source`, and one output at `out`."""

    name: str
    copier: str
    source: str
    out: str

    def __init__(self) -> None:
        self._copies: dict[Path, list[float]] = {}

    @abstractmethod
    def hold(self, folder: Path) -> None: ...

    @abstractmethod
    def copy(self) -> None: ...

    @abstractmethod
    def clear(self, path: str) -> None: ...

    def copy_seconds(self, folder: Path) -> float:
        """Make a folder the source. Returns its quickest copy on this site so far, since a slow one would flatter us."""
        self.hold(folder)
        times = self._copies.setdefault(folder, [])
        for _ in range(1 if times else 2 * TRIES):
            self.clear(self.out)
            times.append(seconds_of(self.copy))
        return min(times)


class Folder(Site):
    """On a disk, the copy is made durable as reshard's output is."""

    def __init__(self, root: Path, is_disk: bool) -> None:
        super().__init__()
        self.name, self.copier = ("disk", "cp -r and sync") if is_disk else ("tmpfs", "cp -r")
        self.source, self.out, self.is_disk = str(root / "held"), str(root / "out"), is_disk

    def hold(self, folder: Path) -> None:
        self.clear(self.source)
        shutil.copytree(folder, self.source)

    def copy(self) -> None:
        subprocess.run(["cp", "-r", self.source, self.out], check=True)
        if self.is_disk:
            os.sync()

    def clear(self, path: str) -> None:
        remove(Path(path))
        if self.is_disk:
            os.sync()


class Bucket(Site):
    name, copier, source, out = "MinIO", "a copy with boto3", f"{BUCKET}/held", f"{BUCKET}/out"

    def __init__(self, server: Minio) -> None:
        super().__init__()
        self.server = server

    def hold(self, folder: Path) -> None:
        self.clear(self.source)
        self.server.upload(folder, "held")

    def copy(self) -> None:
        copy(self.source, self.out)

    def clear(self, path: str) -> None:
        self.server.remove(path.rpartition("/")[2])
