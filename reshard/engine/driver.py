"""Running one transaction from its record to its commit, on threads or on Ray."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from reshard.engine import cluster
from reshard.engine.journal import Journal
from reshard.engine.progress import Progress
from reshard.engine.queue import Queue
from reshard.engine.threads import cpu_count, default_threads, run_on_threads
from reshard.engine.transaction import Transaction
from reshard.engine.worker import Assignment, Result
from reshard.errors import InputError, ReshardError, RunError, StoreUnavailableError, WorkersLostError
from reshard.options import Running
from reshard.plan.tasks import Task
from reshard.storage import retries
from reshard.storage.base import Sharing
from reshard.units import GIB, MIB, show_size

log = logging.getLogger("reshard")

# One process's cloud client runs on one core. With cores to spare, actors repay Ray's start from here on.
_RAY_PAYS_FROM_NBYTES = 8 * GIB
_RAY_PAYS_FROM_CPUS = 4
# From a disk, threads run out of the interpreter's lock only on large machines.
_LOCAL_RAY_PAYS_FROM_NBYTES = 128 * GIB
_LOCAL_RAY_PAYS_FROM_CPUS = 32
# The calls that an actor runs at once. With no network to wait for, a second would only hinder the first.
_ONE_MACHINE_LANES, _SHARED_DISK_LANES, _REMOTE_LANES = 1, 2, 12
_LARGE_READS_BESIDE_UPLOADS = _REMOTE_LANES // 3
# A call costs about as much as moving 8 MB between disks, so there one call takes several tasks.
_LOCAL_CALL_NBYTES = 256 * MIB
# With a bucket, a process admits tasks up to about this much memory. More would only fill memory.
_IN_FLIGHT_NBYTES = 640 * MIB
# Twice the uploads in flight, so that some tasks read while a batch of uploads ends.
_REMOTE_THREADS = 32


@dataclass
class Outcome:
    """What one run did. It is filled in as the run goes, so that a failure can report it too."""

    executor: str = "threads"
    workers: int = 0
    device: str = "cpu"
    bytes_read: int = 0
    bytes_written: int = 0
    bytes_resumed: int = 0
    retries: int = 0
    # Starting or joining Ray, and the wait for the first actor.
    starting_seconds: float = 0.0
    # From the first worker being ready to the last task's end.
    moving_seconds: float = 0.0
    tasks_by_node: dict[str, int] = field(default_factory=dict)
    unchanged: bool = False


def _is_remote(transaction: Transaction) -> bool:
    return transaction.store.remote or any(file.location.scheme for file in transaction.job.inputs)


def choose_mode(transaction: Transaction, options: Running) -> str:
    """`off`, `local`, `auto` for the cluster that is given, or an address."""
    if options.ray != "auto":
        return options.ray
    if cluster.cluster_is_given():
        return "auto"
    least_nbytes, least_cpus = (_LOCAL_RAY_PAYS_FROM_NBYTES, _LOCAL_RAY_PAYS_FROM_CPUS)
    if _is_remote(transaction):
        least_nbytes, least_cpus = (_RAY_PAYS_FROM_NBYTES, _RAY_PAYS_FROM_CPUS)
    nbytes = max(transaction.plan.nbytes, transaction.plan.nbytes_read)
    return "local" if nbytes >= least_nbytes and cpu_count() >= least_cpus else "off"


def project(transaction: Transaction, options: Running, outcome: Outcome) -> str:
    """Fill in the executor and its workers as far as they are known before Ray runs. Returns the mode."""
    mode = choose_mode(transaction, options)
    outcome.executor = "threads" if mode == "off" else "ray"
    threads = _REMOTE_THREADS if _is_remote(transaction) else default_threads(False)
    default = threads if mode == "off" else cpu_count() if mode == "local" else 0
    outcome.workers = min(options.workers or default, len(transaction.plan.tasks))
    return mode


def choose_device(options: Running, computes: bool, on_ray: bool) -> str:
    """`auto` means the CPU: every kernel here is bound by memory, and a GPU adds two copies over its bus."""
    if options.device != "cuda":
        return "cpu"
    if on_ray:
        from reshard.engine.actors import has_gpu

        found = has_gpu()
    else:
        import torch

        found = torch.cuda.is_available()
    if not found:
        raise InputError(f"--device cuda: {'the cluster' if on_ray else 'this machine'} has no GPU that torch can use")
    return "cuda" if computes else "cpu"


@contextmanager
def _settled(transaction: Transaction) -> Iterator[None]:
    """A job that cannot succeed leaves nothing behind. One that an outage or the user stopped keeps its parts."""
    try:
        yield
    except (StoreUnavailableError, WorkersLostError) as error:
        raise type(error)(f"{error}\nThe same command resumes the job; `reshard clean` discards it.") from error
    except ReshardError:
        if transaction.held is None or transaction.record.state != "writing":
            raise
        if not transaction.taken_over():
            with suppress(ReshardError):
                transaction.abandon()
            raise
        transaction.conclude()


def drive(transaction: Transaction, options: Running, outcome: Outcome, session: ExitStack) -> None:
    """Ray, once started, stays up until `session` closes."""
    mode = project(transaction, options, outcome)
    if mode != "off":
        asked = time.monotonic()
        session.enter_context(cluster.connected(mode, max(cpu_count(), options.workers or 0)))
        outcome.starting_seconds = time.monotonic() - asked
    outcome.device = choose_device(options, transaction.plan.computes, mode != "off")
    with _settled(transaction):
        if not transaction.open():
            outcome.unchanged = True
            return
        queue = _write(transaction, options, outcome)
        transaction.commit(queue.receipts)
        outcome.retries += retries.take()


def _write(transaction: Transaction, options: Running, outcome: Outcome) -> Queue:
    plan, record = transaction.plan, transaction.record
    journal = Journal(transaction.store, record, plan)
    finished = journal.finished() if transaction.joined else []
    outcome.bytes_resumed = sum(plan.tasks[result.task].nbytes for result in finished)
    if finished:
        log.info("Resuming: %s of %s is stored already.", show_size(outcome.bytes_resumed), show_size(plan.nbytes))
    progress = Progress("Wrote", plan.nbytes, outcome.bytes_resumed)
    started = ended = time.monotonic()

    def on_result(task: Task, result: Result) -> None:
        nonlocal ended
        ended = time.monotonic()
        outcome.bytes_read += result.nbytes_read
        outcome.bytes_written += task.nbytes
        outcome.retries = queue.retries
        journal.add(result, task.nbytes)
        progress.advance(task.nbytes)

    def tick() -> None:
        if queue:
            journal.tick()
            transaction.watch()
        progress.advance(0)

    queue = Queue(plan, finished, on_result, tick)
    uploads = {name: record.upload(name) for name in plan.sizes}
    budget = min(transaction.budget, max(_REMOTE_THREADS, outcome.workers) * plan.peak_memory)
    if _is_remote(transaction) and not options.workers:
        budget = min(budget, max(_IN_FLIGHT_NBYTES, 2 * plan.peak_memory))
    assignment = Assignment(transaction.store.location, uploads, budget, outcome.device)
    try:
        if outcome.executor == "threads":
            run_on_threads(queue, assignment, max(1, outcome.workers))
        elif queue:
            asked, started = started, _run_on_ray(queue, assignment, transaction, options, outcome)
            outcome.starting_seconds += started - asked
    except MemoryError:
        raise RunError("the machine ran out of memory; lower --memory") from None
    finally:
        journal.close(flush=bool(queue))
    outcome.moving_seconds = round(ended - started, 3)
    return queue


def _run_on_ray(
    queue: Queue, assignment: Assignment, transaction: Transaction, options: Running, outcome: Outcome
) -> float:
    """Returns when the first actor was ready."""
    from reshard.engine.actors import ActorPool, Demand, live_nodes

    store, remote = transaction.store, _is_remote(transaction)
    # The largest file of each local folder stands for the folder.
    by_size = sorted(transaction.job.inputs, key=lambda file: file.size)
    local = list({file.location: file for file in by_size if not file.location.scheme}.values())
    if not store.remote and (staged := store.stat(next(iter(assignment.uploads.values())).token)):
        local.append(staged)
    alone = len(live_nodes()) == 1
    if not (alone and options.ray == "local"):
        assignment = assignment._replace(sharing=Sharing.HOME)
    if store.remote:
        assignment = assignment._replace(large_reads=_LARGE_READS_BESIDE_UPLOADS)
    lanes = _REMOTE_LANES if remote else _ONE_MACHINE_LANES if alone else _SHARED_DISK_LANES
    pool = ActorPool(queue, assignment, Demand(options.workers, lanes, local, 0 if remote else _LOCAL_CALL_NBYTES))
    try:
        pool.run()
    finally:
        outcome.workers, outcome.retries = pool.most_ready, queue.retries
        outcome.tasks_by_node = dict(pool.tasks_by_node)
    return pool.started_at or time.monotonic()
