"""Output files to tasks. Nothing here reads a byte."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from reshard.containers.files import Data, OutputFile, Trailer, nbytes_of
from reshard.errors import InputError
from reshard.plan.chunks import Limits, Member, batches, chunks, member_of, reads_of, siblings
from reshard.plan.packing import Atom, Body, Draft, pack
from reshard.plan.tasks import MOST_CARRIED_NBYTES, Chunk, Part, Plan, Span, Tail, Task, streams
from reshard.storage.base import WritableStore
from reshard.tensors.evaluate import SCRATCH_NBYTES, TILE_CACHE_NBYTES, uses_torch
from reshard.tensors.sources import Prepared, Stored
from reshard.tensors.tensor import Tensor
from reshard.units import ALIGNMENT, GIB, KIB, MIB, ceil_div

_LEAST_TASK_MEMORY = 256 * KIB
_STAGE_NBYTES = 16 * GIB
_LOCAL_STEP_NBYTES = 2 * MIB
# What the tiles of a step that streams are read into.
_STREAMING_NBYTES = 8 * MIB


def plan_files(files: Sequence[OutputFile], store: WritableStore, budget: int, task_memory: int | None = None) -> Plan:
    """The plan with the largest tasks that fit the budget, or with those of an earlier run's `task_memory`."""
    if task_memory:
        return _Planner(files, store, task_memory).plan()
    task_memory = max(_LEAST_TASK_MEMORY, 1 << (max(2, budget).bit_length() - 2))
    least = None
    while task_memory >= _LEAST_TASK_MEMORY:
        plan = _Planner(files, store, task_memory).plan()
        if plan.peak_memory <= budget:
            return plan
        # A budget of twice the task memory or more tries this plan again.
        enough = max(plan.peak_memory, 2 * task_memory)
        least = min(least or enough, enough)
        task_memory //= 2
    raise InputError(f"--memory is too small for this job; {ceil_div(least or 0, MIB)}MiB would do")


@dataclass
class _File:
    """A file as a body that workers write, and a tail that waits for by-products."""

    output: OutputFile
    size: int
    body: Body
    tail_offset: int
    atoms: list[Atom] = field(default_factory=list)


class _Planner:
    def __init__(self, files: Sequence[OutputFile], store: WritableStore, task_memory: int) -> None:
        self.store = store
        self.files = {output.name: self._divided(output) for output in files}
        assert len(self.files) == len(files), "two output files have one name"
        total = sum(file.size for file in self.files.values())
        least = max((file.body.min_part_nbytes for file in self.files.values()), default=0)
        part_nbytes = max(least, 16 * MIB if total > 32 * GIB else 8 * MIB) if least else 16 * MIB
        self.limits = Limits(task_memory, least, min(part_nbytes, max(least, task_memory // 2)))
        # Enough tasks to balance workers and to lose little to a fault; few enough for one driver to hand out.
        largest = 64 * MIB if least else 256 * MIB
        self.task_nbytes = max(8 * MIB, min(total // 128, 32 * MIB), min(total // 4096, largest))
        if least:
            self.task_nbytes = min(max(8 * MIB, min(total // 4096, largest)), max(least, task_memory // 4))
        self.nbytes_read = self.requests = 0
        self.rereads = False

    def _divided(self, output: OutputFile) -> _File:
        size, offset = output.nbytes, 0
        least = self.store.min_part_nbytes and max(self.store.min_part_nbytes, size * 10 // (9 * self.store.max_parts))
        for segment in output.segments:
            if isinstance(segment, Trailer) or (isinstance(segment, Data) and segment.late and least):
                offset = offset if offset >= least else 0
                break
            offset += nbytes_of(segment)
        return _File(output, size, Body(output.name, least, has_tail=offset < size), offset)

    def _members(self, file: _File) -> Iterator[Member]:
        position, name = 0, file.output.name
        for segment in file.output.segments if file.size else [b""]:
            if isinstance(segment, Data) and segment.tensor.numel:
                yield member_of(segment.tensor, self.limits.task_memory, name, position, segment.crc32)
            elif isinstance(segment, bytes) and ((segment and position < file.tail_offset) or not file.size):
                for start in range(0, len(segment) or 1, MOST_CARRIED_NBYTES):
                    literal = segment[start : start + MOST_CARRIED_NBYTES]
                    yield Member(Span(literal, 0, len(literal), 1, name, position + start), [])
            position += nbytes_of(segment)

    def _place_atoms(self, members: list[Member]) -> list[Atom]:
        """Cut every member into atoms and put them in their bodies. Returns those that lie in tails."""
        for group in siblings(members):
            for cutting in chunks(group, self.limits):
                self.rereads |= cutting.rereads
                together: list[Atom] = []
                together += [Atom(member, cutting, together) for member in cutting.members]
                for atom in together:
                    self.files[atom.member.span.file].atoms.append(atom)
        loose = []
        for file in self.files.values():
            file.atoms.sort(key=lambda atom: atom.start)
            for atom in file.atoms:
                if atom.start < file.tail_offset or not file.size:
                    atom.body, atom.index = file.body, len(file.body.atoms)
                    file.body.atoms.append(atom)
                else:
                    loose.append(atom)
        return loose

    def plan(self) -> Plan:
        members = [member for file in self.files.values() for member in self._members(file)]
        loose = self._place_atoms(members)
        drafts = list(pack([file.body for file in self.files.values()], loose, self.limits, self.task_nbytes))
        numbers: dict[tuple[Body, int], int] = {}
        counts = dict.fromkeys(self.files, 0)
        for body, first in sorted((run for draft in drafts for run in draft.runs), key=lambda run: run[1]):
            numbers[body, first] = counts[body.name] = counts[body.name] + 1
        prepared = {s.key: s for member in members for s, _ in member.needs if isinstance(s, Prepared)}
        tasks = [self._preparation(number, source) for number, source in enumerate(prepared.values())]
        makers = {key: number for number, key in enumerate(prepared)}
        ids, done, first_stage = {}, 0, len(tasks[:1])
        for draft in drafts:
            ids[draft] = len(tasks)
            tasks.append(self._task(len(tasks), first_stage + done // _STAGE_NBYTES, draft, numbers, makers))
            done += draft.nbytes
        tails, last_stage = {}, tasks[-1].stage + 1 if tasks else 0
        for name, file in self.files.items():
            if file.body.has_tail:
                part = Part(name, counts[name] + 1, file.tail_offset, file.size - file.tail_offset)
                after = {ids[a.task] for a in file.atoms if a.task and (a.member.span.crc32 or not a.body)}
                tails[len(tasks)] = _tail(file)
                tasks.append(Task(len(tasks), last_stage, [part], [], 2 * part.size, sorted(after)))
        _assert_covered(tasks, {name: file.size for name, file in self.files.items()})
        contents = [member.span.content for member in members]
        return Plan(
            [file.output for file in self.files.values()],
            {name: file.size for name, file in self.files.items()},
            tasks,
            tails,
            self.limits.task_memory,
            self.nbytes_read,
            self.requests,
            computes=bool(prepared) or any(isinstance(item, Tensor) and uses_torch(item) for item in contents),
            rereads=self.rereads or any(draft.split_siblings for draft in drafts),
        )

    def _preparation(self, number: int, source: Prepared) -> Task:
        self.nbytes_read += sum(tensor.nbytes for tensor in source.inputs())
        return Task(number, 0, [], [], self.limits.task_memory, prepares=source)

    def _task(
        self, number: int, stage: int, draft: Draft, numbers: dict[tuple[Body, int], int], makers: dict[str, int]
    ) -> Task:
        parts: list[Part] = []
        part_of: dict[Atom, int] = {}
        for (body, first), last in draft.runs.items():
            part_of |= dict.fromkeys(body.atoms[first : last + 1], len(parts))
            start = body.atoms[first].start
            parts.append(Part(body.name, numbers[body, first], start, body.atoms[last].stop - start))
        steps, for_reads, reading, largest = [], 0, 0, 0
        for step in self._steps(draft):
            reads = reads_of([atom.member for atoms in step for atom in atoms])
            self.nbytes_read, self.requests = self.nbytes_read + reads.nbytes, self.requests + reads.requests
            steps.append(
                [
                    Chunk([a.member.span._replace(part=part_of.get(a)) for a in atoms], atoms[0].chunk.streams)
                    for atoms in step
                ]
            )
            for_reads = max(for_reads, reads.memory)
            reading = max(reading, min(reads.held, _STREAMING_NBYTES) if streams(steps[-1]) else reads.held)
            largest = max(largest, *(atom.stop - atom.start for atoms in step for atom in atoms))
        buffers = sum([a.stop - a.start for a in draft.atoms if self.limits.min_part_nbytes or not a.body])
        computing = min(SCRATCH_NBYTES + TILE_CACHE_NBYTES, 4 * largest)
        scratch = min(SCRATCH_NBYTES, computing // ALIGNMENT * ALIGNMENT)
        keys = {s.key for a in draft.atoms for s, _ in a.member.needs if isinstance(s, Prepared)} if makers else ()
        after, inputs = sorted(makers[key] for key in keys), dict.fromkeys(keys, b"")
        memory = for_reads + buffers + computing
        return Task(number, stage, parts, steps, memory, after, None, inputs, reading, scratch, draft.carried)

    def _steps(self, draft: Draft) -> Iterator[list[list[Atom]]]:
        """A task's atoms by chunk, in batches that are read together: small from a disk, large from a bucket."""
        by_chunk: dict[int, list[Atom]] = {}
        for atom in draft.atoms:
            by_chunk.setdefault(id(atom.chunk), []).append(atom)
        sources = (source for atom in draft.atoms for source, _ in atom.member.needs if isinstance(source, Stored))
        remote = (source := next(sources, None)) is not None and source.file.location.scheme
        limit = min(64 * MIB if remote else _LOCAL_STEP_NBYTES, self.limits.task_memory // 2)
        return batches(by_chunk.values(), lambda atoms: [atom.member for atom in atoms], limit)


def _assert_covered(tasks: Sequence[Task], sizes: dict[str, int]) -> None:
    """A hole would be published as zeros, so no plan leaves without this check."""
    reached = dict.fromkeys(sizes, 0)
    for part in sorted(part for task in tasks for part in task.parts):
        assert part.offset == reached[part.file], part
        reached[part.file] += part.size
    assert reached == sizes


def _tail(file: _File) -> Tail:
    segments: list[bytes | str | Trailer] = []
    checksummed = []
    position = index = 0
    for segment in file.output.segments:
        stop, first = position + nbytes_of(segment), index
        while index < len(file.atoms) and file.atoms[index].start < stop:
            index += 1
        spans = [atom.member.span for atom in file.atoms[first:index]]
        if isinstance(segment, Data) and segment.crc32:
            checksummed.append([(span.key, span.nbytes) for span in spans])
        if position >= file.tail_offset:
            segments += [span.key for span in spans] if isinstance(segment, Data) else [segment]
        position = stop
    return Tail(segments, checksummed)
