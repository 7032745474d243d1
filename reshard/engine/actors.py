"""Running tasks on Ray actors. The driver keeps the queue, so a lost actor costs only its tasks in flight."""

import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError, RuntimeEnvSetupError
from ray.util import metrics
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reshard.engine.queue import Queue
from reshard.engine.worker import Assignment, Result, Worker
from reshard.errors import InputError, ReshardError, RunError, WorkersLostError
from reshard.plan.tasks import MOST_CARRIED_NBYTES, Task
from reshard.storage.base import File, Sharing
from reshard.storage.stores import open_store
from reshard.units import GIB, ceil_div

log = logging.getLogger("reshard")

_ATTEMPTS = 5
_GPU_SHARE = 0.25
_LOOK_EVERY_S = 1.0
# Where the cluster can grow, ask for an actor per this many bytes, up to a limit.
_NBYTES_PER_ACTOR, _MOST_ASKED_FOR = 8 * GIB, 64


def _timeout_s(name: str, default: float) -> float:
    return float(os.environ.get(f"RESHARD_{name}_TIMEOUT", default))


def _this_node() -> str | None:
    """A Ray Client's driver is on none."""
    return None if ray.util.client.ray.is_connected() else str(ray.get_runtime_context().get_node_id())


class _Actor:
    def __init__(self, assignment: Assignment, computes: bool, drivers_node: str | None) -> None:
        if _this_node() != drivers_node:
            assignment = assignment._replace(sharing=Sharing.AWAY)
        self.worker = Worker(assignment)
        self.bytes = metrics.Counter("reshard_bytes", "Bytes read and written.", tag_keys=("op",))
        self.tasks = metrics.Counter("reshard_tasks", "Tasks finished.")
        if computes:
            import torch

            torch.set_num_threads(1)

    def report(self, files: Sequence[File]) -> tuple[str | None, list[str]]:
        """This actor's node, and the folders of those of the driver's local files that are not the same here."""
        seen = [(file, open_store(file.location).stat(file.name)) for file in files]
        unseen = [file.location.shown for file, here in seen if here is None or here.size != file.size]
        return _this_node(), unseen

    def ping(self) -> None:
        pass

    def run(self, tasks: Sequence[Task]) -> list[Result] | ReshardError:
        try:
            results = [self.worker.run(task) for task in tasks]
        except ReshardError as error:
            return error
        for op, nbytes in (("read", sum(r.nbytes_read for r in results)), ("write", sum(t.nbytes for t in tasks))):
            if nbytes:
                self.bytes.inc(nbytes, {"op": op})
        self.tasks.inc(len(tasks))
        return results


class Demand(NamedTuple):
    """How many actors the user asked for, the calls that each runs at once, and the local files they must see."""

    actors: int | None
    lanes: int
    local_files: Sequence[File]
    # A call takes further tasks, to run one after another, while it has fewer bytes than this.
    call_nbytes: int = 0


@dataclass(eq=False)
class _Member:
    handle: Any
    # Known once it has started.
    node: str = ""
    # The tasks in flight, each with the time it was sent; and when the unanswered ping was sent.
    tasks: dict[int, float] = field(default_factory=dict)
    pinged: float | None = None
    last_heard: float = field(default_factory=time.monotonic)

    @property
    def ready(self) -> bool:
        return bool(self.node)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def has_gpu() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


class ActorPool:
    """Actors get work as they arrive, and are replaced when they die or fall silent."""

    def __init__(self, queue: Queue, assignment: Assignment, demand: Demand) -> None:
        self.queue, self.assignment, self.demand = queue, assignment, demand
        self.members: list[_Member] = []
        # What each call in flight is: "start", "ping" or "run".
        self.calls: dict[Any, tuple[_Member, str]] = {}
        self.attempts: Counter[int | str] = Counter()
        self.strategy: Any = "SPREAD"
        self.most_ready = 0
        self.tasks_by_node: Counter[str] = Counter()
        self.started_at: float | None = None
        self._unserved_since = time.monotonic()
        self._remote_class = ray.remote(_Actor)

    def run(self) -> None:
        retries, counted, looked = metrics.Counter("reshard_retries", "Requests and tasks retried."), 0, 0.0
        try:
            while self.queue:
                if time.monotonic() - looked > _LOOK_EVERY_S:
                    self._watch()
                    self._grow()
                    looked = time.monotonic()
                self._hand_out()
                self._collect()
                self.queue.tick()
                if self.queue.retries > counted:
                    retries.inc(self.queue.retries - counted)
                    counted = self.queue.retries
        finally:
            for member in self.members:
                ray.kill(member.handle)

    def _wanted(self) -> int:
        resources = ray.cluster_resources()
        room = resources.get("CPU", 0)
        if self.assignment.device == "cuda":
            room = min(room, resources.get("GPU", 0) / _GPU_SHARE)
        worthwhile = min(_MOST_ASKED_FOR, ceil_div(self.queue.plan.nbytes, _NBYTES_PER_ACTOR))
        return min(len(self.queue), self.demand.actors or max(1, int(room), worthwhile))

    def _grow(self) -> None:
        plan, lanes = self.queue.plan, self.demand.lanes
        for _ in range(self._wanted() - len(self.members)):
            handle = self._remote_class.options(
                num_cpus=1,
                num_gpus=_GPU_SHARE if self.assignment.device == "cuda" else 0,
                memory=min(self.assignment.budget, plan.peak_memory * lanes),
                max_concurrency=lanes + 1,
                scheduling_strategy=self.strategy,
            ).remote(self.assignment, plan.computes, _this_node())
            self.members.append(member := _Member(handle))
            self.calls[handle.report.remote(self.demand.local_files)] = (member, "start")

    def _next_tasks(self) -> list[Task]:
        """The tasks of one call. Towards the job's end they get fewer, so that all actors finish together."""
        most = max(1, len(self.queue) // (2 * self.demand.lanes * len(self.members)))
        tasks: list[Task] = []
        while len(tasks) < most and (task := self.queue.pop()):
            tasks.append(task)
            nbytes, carried = sum(task.nbytes for task in tasks), sum(task.carried for task in tasks)
            if task.prepares or nbytes >= self.demand.call_nbytes or carried >= MOST_CARRIED_NBYTES:
                break
        return tasks

    def _hand_out(self) -> None:
        """One call to each actor in turn, so that even a small job is spread."""
        loads = Counter(member for member, what in self.calls.values() if what == "run")
        for lane in range(self.demand.lanes):
            for member in self.members:
                if member.ready and loads[member] <= lane:
                    if not (tasks := self._next_tasks()):
                        return
                    member.tasks |= dict.fromkeys((task.id for task in tasks), time.monotonic())
                    self.calls[member.handle.run.remote(tasks)] = (member, "run")

    def _collect(self) -> None:
        if not self.calls:
            time.sleep(0.1)
            return
        finished, waiting = ray.wait(list(self.calls), timeout=0.2)
        if finished and waiting:
            finished += ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]
        for call in finished:
            if call in self.calls:
                self._answered(call, *self.calls.pop(call))

    def _answered(self, call: Any, member: _Member, what: str) -> None:
        try:
            answer = ray.get(call)
        except RuntimeEnvSetupError as error:
            raise RunError(f"Ray could not set a worker up: {error}") from None
        except RayError as error:
            if isinstance(error, RayTaskError) and not isinstance(error, RayActorError):
                raise RunError(f"a worker failed: {error}") from None
            self._lose(member, str(error))
            return
        member.last_heard = time.monotonic()
        if isinstance(answer, ReshardError):
            raise answer
        if what == "run":
            for result in answer:
                del member.tasks[result.task]
                self.tasks_by_node[member.node[:8]] += 1
                self.queue.done(result)
        elif what == "ping":
            member.pinged = None
        elif answer[1]:
            self._stay_on_this_node(answer[1][0])
        else:
            member.node, self.attempts["start"] = answer[0], 0
            self.started_at = self.started_at or time.monotonic()
            self.most_ready = max(self.most_ready, sum(member.ready for member in self.members))

    def _stay_on_this_node(self, path: str) -> None:
        here = _this_node()
        cpus = sum(node["Resources"].get("CPU", 0) for node in live_nodes() if node["NodeID"] == here)
        if not cpus or self.strategy != "SPREAD":
            raise InputError(
                f"the cluster's nodes do not share the local path {path}, and the driver's node has no CPU for workers; "
                "use a bucket, a shared filesystem, or --ray off"
            )
        log.info("Other nodes do not share %s, so the job stays on this node.", path)
        self.strategy = NodeAffinitySchedulingStrategy(here, soft=False)
        for member in [member for member in self.members if not member.ready]:
            self._remove(member)

    def _remove(self, member: _Member) -> None:
        ray.kill(member.handle)
        self.members.remove(member)
        self.calls = {call: entry for call, entry in self.calls.items() if entry[0] is not member}

    def _lose(self, member: _Member, cause: str) -> None:
        self._remove(member)
        log.warning("Lost a worker; %d tasks will run again: %s", len(member.tasks), cause.strip().partition("\n")[0])
        for what in member.tasks if member.ready else ["start"]:
            self.attempts[what] += 1
            if self.attempts[what] >= _ATTEMPTS + (len(self.members) if what == "start" else 0):
                raise WorkersLostError(f"workers kept dying; the last cause was: {cause}")
            if isinstance(what, int):
                self.queue.put_back(what)

    def _watch(self) -> None:
        """A frozen node raises nothing for a long time, so actors with work must answer pings, and finish it."""
        now, silence, patience = time.monotonic(), _timeout_s("SILENCE", 60), _timeout_s("WORKER", 600)
        for member in [member for member in self.members if member.tasks]:
            bounded = [sent for task, sent in member.tasks.items() if not self.queue.plan.tasks[task].prepares]
            if member.pinged and now - member.pinged > silence:
                self._lose(member, f"it did not answer for {silence:.0f} s")
            elif now - min(bounded, default=now) > _timeout_s("TASK", 1800):
                self._lose(member, "a task passed its deadline")
            elif not member.pinged and now - member.last_heard > _LOOK_EVERY_S:
                member.pinged = now
                self.calls[member.handle.ping.remote()] = (member, "ping")
        if any(member.ready for member in self.members):
            self._unserved_since = now
        elif now - self._unserved_since > patience:
            free = {key: value for key, value in ray.available_resources().items() if key in ("CPU", "GPU", "memory")}
            gpu = f" and {_GPU_SHARE} GPU" if self.assignment.device == "cuda" else ""
            raise WorkersLostError(
                f"no worker arrived in {patience:.0f} s. Each needs 1 CPU{gpu}; the cluster has {free} free"
            )
