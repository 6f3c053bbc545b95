"""The cache of a model with recurrent layers, whose state cannot be cut back to a shorter prefix.

A page in the tree may have a snapshot: the state after its last token. A sequence can resume only there.
Taking one costs no copy, since the sequence just goes on in another state. They are taken
- at the page boundaries before the ends of a prompt's last two turns, for the next turn and for an edit;
- before the first turn that still has its reasoning, which the template drops when the user speaks again;
- where a prompt branches from an earlier one, for the next that shares as much;
- at the latest page boundary, and at the very end, for a sequence that is continued.
"""

from collections.abc import Collection
from contextlib import suppress
from itertools import islice

from tritwise.backends.base import Program
from tritwise.errors import DeviceError
from tritwise.runtime.cache import Lease, Page, PageCache, Turns
from tritwise.step import MAX_ROWS, PAGE_TOKENS

SNAPSHOT_BYTES = 256 << 20
MIN_SNAPSHOTS = 6  # more than one turn leaves, however large a state is


class SnapshotCache(PageCache):
    def __init__(self, program: Program, bytes_per_token: int, state_bytes: int) -> None:
        self.max_snapshots = max(MIN_SNAPSHOTS, SNAPSHOT_BYTES // state_bytes)
        self.states = 0  # that the program has reserved
        super().__init__(program, bytes_per_token)

    def clear(self) -> None:
        super().clear()
        self._free_states = list(range(self.states))
        self._snapshots: dict[Page, int] = {}  # least recently used first
        self._being_read: set[int] = set()  # by the step being put together, which must not write them

    def begin_step(self) -> None:
        self._being_read.clear()

    def lease(self, prefix: list[int], turns: Turns) -> Lease:
        lease, (last, branch) = Lease(), self._search(prefix)
        settled = _before_reasoning(prefix, turns)
        lease.marks = _marks(prefix, turns.ends) | {branch, settled}
        if last is None:
            return lease
        path = [last]
        while (parent := path[-1].parent) and parent is not self._root:
            path.append(parent)
        for page in reversed(path):
            self._join(lease, page, len(page.tokens))
        lease.shared, lease.state = lease.length // PAGE_TOKENS, self._snapshots.pop(last)
        if len(last.tokens) == PAGE_TOKENS:
            self._snapshots[last] = lease.state
        else:  # the page is about to be written, so it and its state become this sequence's own
            self._unlink(last)
            lease.owns_state = True
        for page in lease.pages[settled // PAGE_TOKENS - 1 : settled // PAGE_TOKENS]:
            if page in self._snapshots:  # counts as used, or a few calls of tools would push it out
                self._snapshots[page] = self._snapshots.pop(page)
        return lease

    def advance(self, lease: Lease, tokens: list[int], length: int) -> tuple[int, int]:
        start, source, target = lease.length, lease.state, lease.state
        if not lease.owns_state:
            target = self._take_state()  # as a last resort, the very snapshot that it resumes from
        elif start % PAGE_TOKENS == 0 and start <= len(tokens):
            with suppress(DeviceError):  # a snapshot is not worth failing for
                target = self._take_state()
        self._being_read.add(source)
        try:
            super().advance(lease, tokens, length)
        except DeviceError:
            if target != source or not lease.owns_state:
                self._free_states.append(target)
            raise
        if lease.owns_state and target != source:
            self.share(lease, tokens, start)
            page = lease.pages[start // PAGE_TOKENS - 1]
            self._drop(lease.passing)
            self._keep(page, source)
            lease.passing = None if start in lease.marks else page
        lease.state, lease.owns_state = target, True
        return source, target

    def release(self, lease: Lease, tokens: list[int]) -> None:
        super().release(lease, tokens)
        if lease.owns_state and lease.length <= len(tokens):
            self._keep(lease.pages[(lease.length - 1) // PAGE_TOKENS], lease.state)
        elif lease.owns_state:  # it has seen a token that we have not
            self._free_states.append(lease.state)

    def _search(self, prefix: list[int]) -> tuple[Page | None, int]:
        """The furthest page within `prefix` that has a snapshot, and how far full pages match at all.

        What had to be computed again is in the tree twice, so several paths may match.
        """
        level, length, best = [self._root], 0, None
        while True:
            wanted = prefix[length : length + PAGE_TOKENS]
            pages = [p for parent in level for p in parent.children if p.tokens == wanted[: len(p.tokens)]]
            resumable = (page for page in pages if page in self._snapshots)
            best = max(resumable, key=lambda page: len(page.tokens), default=best)
            if not (level := [page for page in pages if len(page.tokens) == PAGE_TOKENS]):
                return best, length
            length += PAGE_TOKENS

    def _keep(self, page: Page, state: int) -> None:
        self._drop(page)
        self._snapshots[page] = state
        while len(self._snapshots) > self.max_snapshots:
            self._drop(next(iter(self._snapshots)))

    def _drop(self, page: Page | None) -> None:
        if page is not None and page in self._snapshots:
            self._free_states.append(self._snapshots.pop(page))

    def _unlink(self, page: Page) -> None:
        self._drop(page)
        super()._unlink(page)

    def _take_state(self) -> int:
        for state in self._free_states:
            if state not in self._being_read:
                self._free_states.remove(state)
                return state
        try:
            self.program.reserve_states(self.states + 1)
        except DeviceError:
            for page, state in self._snapshots.items():
                if state not in self._being_read:
                    return self._snapshots.pop(page)
            raise
        self.states += 1
        return self.states - 1


def _before_reasoning(prefix: list[int], turns: Turns) -> int:
    """The last page boundary before the first turn that has reasoning, or 0."""
    end = 0
    for length, token in enumerate(prefix, 1):
        if token in turns.ends:
            end = length
        elif token == turns.reasoning and end:
            return end - end % PAGE_TOKENS
    return 0


def _marks(prefix: list[int], turn_ends: Collection[int]) -> set[int]:
    """Text without turns gets a snapshot only where its last step starts anyway."""
    ends = (length for length in range(len(prefix), 0, -1) if prefix[length - 1] in turn_ends)
    marks = {length - length % PAGE_TOKENS for length in islice(ends, 2)}
    return marks or {len(prefix) - len(prefix) % MAX_ROWS}
