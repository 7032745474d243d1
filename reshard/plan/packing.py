"""Packing chunks into tasks, so that each task holds runs of files that the store accepts as parts."""

import heapq
from collections.abc import Iterator, Sequence

from reshard.plan.chunks import Cutting, Limits, Member
from reshard.plan.tasks import MOST_CARRIED_NBYTES


class Atom:
    """A span's place among those of its file, and the task that has taken it."""

    __slots__ = ("body", "chunk", "index", "member", "siblings", "start", "stop", "task")

    def __init__(self, member: Member, chunk: Cutting, siblings: list["Atom"]) -> None:
        self.member, self.chunk, self.siblings = member, chunk, siblings
        self.start = member.span.position
        self.stop = self.start + member.span.nbytes
        self.body: Body | None = None
        self.index = 0
        self.task: Draft | None = None


class Body:
    """The atoms of a file that workers write, in order. With a tail to follow, none of its parts may be short."""

    def __init__(self, name: str, min_part_nbytes: int, has_tail: bool) -> None:
        self.name, self.min_part_nbytes, self.has_tail = name, min_part_nbytes, has_tail
        self.atoms: list[Atom] = []
        self.cursor = 0

    def next_free(self) -> Atom | None:
        while self.cursor < len(self.atoms) and self.atoms[self.cursor].task:
            self.cursor += 1
        return self.atoms[self.cursor] if self.cursor < len(self.atoms) else None

    def free(self, index: int) -> Atom | None:
        return self.atoms[index] if 0 <= index < len(self.atoms) and not self.atoms[index].task else None

    def too_short(self, first: int, last: int) -> bool:
        is_final = last == len(self.atoms) - 1 and not self.has_tail
        return self.atoms[last].stop - self.atoms[first].start < self.min_part_nbytes and not is_final

    def stranded(self, index: int, step: int) -> list[Atom]:
        """The free atoms from `index` on in one direction, if they are too few to become a part."""
        found: list[Atom] = []
        while atom := self.free(index + step * len(found)):
            found.append(atom)
            if not self.too_short(min(index, atom.index), max(index, atom.index)):
                return []
        return found


class Draft:
    """A task being packed."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.atoms: list[Atom] = []
        self.nbytes = self.carried = 0
        self.split_siblings = False
        # The runs of consecutive atoms: the last index by the first, and the first by the last.
        self.runs: dict[tuple[Body, int], int] = {}
        self._starts: dict[tuple[Body, int], int] = {}

    def is_full(self, task_nbytes: int) -> bool:
        return self.nbytes >= task_nbytes or self.carried >= MOST_CARRIED_NBYTES

    def _take(self, atom: Atom) -> None:
        atom.task = self
        self.atoms.append(atom)
        self.nbytes += atom.stop - atom.start
        self.carried += atom.member.span.carried
        if body := atom.body:
            first = self._starts.pop((body, atom.index - 1), atom.index)
            last = self.runs.pop((body, atom.index + 1), atom.index)
            self.runs[body, first], self._starts[body, last] = last, first

    def take(self, atom: Atom) -> None:
        """Take an atom with its siblings, unless their buffers would burst the task."""
        if atom.task:
            return
        free = [sibling for sibling in atom.siblings if not sibling.task]
        buffered = self.nbytes + sum([sibling.stop - sibling.start for sibling in free])
        if self.limits.min_part_nbytes and self.atoms and buffered > self.limits.task_memory:
            self.split_siblings |= len(free) > 1 and buffered - self.nbytes > self.limits.min_part_nbytes // 8
            free = [sibling for sibling in free if sibling is atom or not sibling.body]
        for sibling in free:
            self._take(sibling)

    def _mend(self, body: Body, first: int) -> bool:
        """Grow one run if what it leaves beside it is too short; or, failing that, if it is too short itself."""
        last = self.runs[body, first]
        wanted = body.stranded(first - 1, -1) + body.stranded(last + 1, 1)
        if not wanted and body.too_short(first, last):
            wanted = [atom] if (atom := body.free(last + 1) or body.free(first - 1)) else []
        for atom in wanted:
            self.take(atom)
        return bool(wanted)

    def close(self) -> None:
        changed = bool(self.limits.min_part_nbytes)
        while changed:
            changed = False
            for run in list(self.runs):
                while run in self.runs and self._mend(*run):
                    changed = True


def pack(bodies: Sequence[Body], loose: Sequence[Atom], limits: Limits, task_nbytes: int) -> Iterator[Draft]:
    """Tasks that advance through all files alike. `loose` atoms are in no body: they become by-products."""
    behind = [(0.0, number) for number in range(len(bodies))]
    while behind:
        body = bodies[number := behind[0][1]]
        if (seed := body.next_free()) is None:
            heapq.heappop(behind)
        elif (done := seed.start / max(1, body.atoms[-1].stop)) > behind[0][0]:
            heapq.heapreplace(behind, (done, number))
        else:
            draft = Draft(limits)
            while not draft.is_full(task_nbytes) and (atom := body.next_free()):
                if draft.atoms and draft.nbytes + atom.stop - atom.start > 2 * task_nbytes:
                    break
                draft.take(atom)
            draft.close()
            yield draft
    draft = Draft(limits)
    for atom in loose:
        draft.take(atom)
        if draft.is_full(task_nbytes):
            yield draft
            draft = Draft(limits)
    if draft.atoms:
        yield draft
