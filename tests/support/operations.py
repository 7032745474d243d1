"""Control over every storage operation of jobs that run in this process, one operation at a time."""

import functools
import random
import threading
from concurrent.futures import Executor, Future

from reshard.engine import journal, threads, verify, worker
from reshard.storage import local, stores
from reshard.storage.gcs import GcsStore
from reshard.storage.s3 import S3Store

_READS = ("listing", "stat", "read_into")
_BUCKET_WRITES = ("put", "delete", "begin", "send_part", "complete", "abort")
OPERATIONS = {
    local.LocalStore: (*_READS, "intact", "put", "delete", "begin", "publish", "settle"),
    local._LocalPart: ("write",),
    S3Store: (*_READS, "held_parts", "open_uploads", *_BUCKET_WRITES),
    GcsStore: (*_READS, "held_parts", *_BUCKET_WRITES),
}
WRITES = {*_BUCKET_WRITES, "publish"}


class Killed(BaseException):
    """The process is gone: nothing that it tries afterwards happens."""


class Inline(Executor):
    def __init__(self, *arguments, **options):
        pass

    def submit(self, call, *arguments):
        future = Future()
        try:
            future.set_result(call(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class Operations:
    """Runs each job on one thread, and calls that thread's hook before each of its operations."""

    def __init__(self, monkeypatch):
        self.thread = threading.local()
        for module in (journal, threads, verify, worker, stores):
            monkeypatch.setattr(module, "ThreadPoolExecutor", Inline)
        for cls, names in OPERATIONS.items():
            for name in names:
                monkeypatch.setattr(cls, name, self._hooked(name, getattr(cls, name)))

    def _hooked(self, name, method):
        @functools.wraps(method)
        def hooked(*arguments, **options):
            hook, self.thread.hook = getattr(self.thread, "hook", None), None
            try:
                if hook:
                    hook(name)
                return method(*arguments, **options)
            finally:
                self.thread.hook = hook

        return hooked

    def under(self, hook, job):
        self.thread.hook = hook
        try:
            return job()
        finally:
            self.thread.hook = None

    def kill_at(self, number, job):
        """Whether the job was killed before its operation of that number, or ended sooner."""
        done = []

        def hook(name):
            if len(done) >= number:
                raise Killed
            done.append(name)

        try:
            self.under(hook, job)
        except Killed:
            return True
        return False

    def interleave(self, seed, jobs, check):
        """Each job's result or error. Turns have seeded lengths, some long; `check` runs after every write."""
        chance, turn, results = random.Random(seed), threading.Condition(), {}
        state = {"running": 0, "left": chance.randrange(80), "wrote": False}

        def pass_on():
            waiting = [number for number in range(len(jobs)) if number not in results]
            state["running"], state["left"] = chance.choice(waiting or [None]), chance.choice([0, 0, 1, 3, 9, 30, 200])
            turn.notify_all()

        def hook(number, name):
            if state["wrote"]:
                check()
            state["left"], state["wrote"] = state["left"] - 1, False
            if state["left"] < 0:
                pass_on()
                turn.wait_for(lambda: state["running"] == number)
            state["wrote"] = name in WRITES

        def run(number):
            with turn:
                turn.wait_for(lambda: state["running"] == number)
                try:
                    results[number] = self.under(functools.partial(hook, number), jobs[number])
                except Exception as error:
                    results[number] = error
                pass_on()

        runners = [threading.Thread(target=run, args=(number,), daemon=True) for number in range(len(jobs))]
        for runner in runners:
            runner.start()
        for runner in runners:
            runner.join()
        check()
        return [results[number] for number in range(len(jobs))]
