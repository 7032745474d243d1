"""The journal of finished tasks, in batches beside the staged parts, so that a rerun does only what is missing."""

import base64
import json
import os
import time
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from reshard.engine.record import Record
from reshard.engine.worker import Result
from reshard.errors import ReshardError
from reshard.plan.tasks import Plan
from reshard.storage.base import File, Receipt, WritableStore
from reshard.storage.stores import concurrently

# A batch is written after this long, or after this share of the job's bytes, whichever comes first.
_EVERY_S = 2.0
_EVERY_SHARE = 0.02
# In a bucket each batch costs two requests, so they come no faster than this.
_LEAST_REMOTE_S = 0.5


class Journal:
    def __init__(self, store: WritableStore, record: Record, plan: Plan) -> None:
        self.store, self.record, self.plan = store, record, plan
        self.folder = f"{record.staging}/journal"
        self._pending: list[Result] = []
        self._nbytes, self._flushed_at = 0, time.monotonic()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="reshard-journal")
        self._writing: Future[None] | None = None

    def add(self, result: Result, nbytes: int) -> None:
        self._pending.append(result)
        self._nbytes += nbytes

    def tick(self) -> None:
        enough = self._nbytes >= _EVERY_SHARE * self.plan.nbytes
        due = time.monotonic() - self._flushed_at >= (_LEAST_REMOTE_S * self.store.remote if enough else _EVERY_S)
        if due and self._pending and (self._writing is None or self._writing.done()):
            self._flush()

    def close(self, flush: bool) -> None:
        if flush and self._pending:
            self._flush()
        self._writer.shutdown()

    def _flush(self) -> None:
        self._writing = self._writer.submit(self._write, self._pending)
        self._pending, self._nbytes, self._flushed_at = [], 0, time.monotonic()

    def _write(self, results: list[Result]) -> None:
        entries = [
            [
                result.task,
                result.receipts,
                {key: base64.b64encode(data).decode() for key, data in result.products.items()},
            ]
            for result in results
        ]
        # A lost batch costs only its tasks, and zlib's checksum exposes one that a power cut has damaged.
        with suppress(ReshardError):
            name = f"{self.folder}/{os.urandom(8).hex()}"
            self.store.put(name, zlib.compress(json.dumps(entries).encode(), 1), durable=False)

    def _read(self, file: File) -> list[Result]:
        with suppress(ReshardError, zlib.error, ValueError, TypeError):
            return [
                Result(
                    task, [Receipt(*part) for part in receipts], {k: base64.b64decode(v) for k, v in products.items()}
                )
                for task, receipts, products in json.loads(zlib.decompress(self.store.read(file)))
            ]
        return []

    def finished(self) -> list[Result]:
        """The journalled tasks whose parts the store still holds intact."""
        batches = concurrently(self._read, self.store.listing(self.folder).files.values(), self.store.remote)
        results = {result.task: result for batch in batches for result in batch}
        claimed: dict[str, list[Receipt]] = {}
        for result in results.values():
            for part, receipt in zip(self.plan.tasks[result.task].parts, result.receipts):
                claimed.setdefault(part.file, []).append(receipt)
        held = concurrently(lambda name: set(self.store.intact(self.record.upload(name), claimed[name], True)), claimed)
        intact = dict(zip(claimed, held))
        return [
            result
            for result in results.values()
            if all(
                receipt in intact[part.file]
                for part, receipt in zip(self.plan.tasks[result.task].parts, result.receipts)
            )
        ]
