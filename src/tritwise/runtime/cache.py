"""Who uses which page of the key-value cache. The pages themselves live in the program.

Pages whose tokens are known form a tree, in which a path from the root spells a prefix. A new sequence
shares the full pages on its path. A page that nobody uses stays in the tree until its room is wanted.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from tritwise.backends.base import Program
from tritwise.errors import DeviceError
from tritwise.step import EMPTY, PAGE_TOKENS

IDLE_BYTES = 128 << 20  # the cache does not grow while it holds this much that nobody uses


class Turns(NamedTuple):
    """The token ids that give a conversation its shape."""

    ends: Collection[int]
    reasoning: int | None  # opens it


@dataclass(eq=False)
class Page:
    index: int
    users: int = 1
    tokens: list[int] = field(default_factory=list)  # of a page in the tree
    parent: "Page | None" = None
    children: list["Page"] = field(default_factory=list)


@dataclass(eq=False)
class Lease:
    """The pages of one sequence."""

    pages: list[Page] = field(default_factory=list)
    table: tuple[int, ...] = ()  # their indices
    shared: int = 0  # how many of them are in the tree
    length: int = 0  # positions that hold keys and values, or will once the submitted steps have run
    # For a model with recurrent layers; see `snapshots.py`:
    state: int = EMPTY  # holds the state after `length` tokens
    owns_state: bool = False  # whether it may be written
    marks: set[int] = field(default_factory=set)  # lengths at which a segment must end, for a snapshot
    passing: Page | None = None  # has the snapshot that the next one replaces


class PageCache:
    def __init__(self, program: Program, bytes_per_token: int) -> None:
        self.program = program
        self.page_bytes = bytes_per_token * PAGE_TOKENS
        self.idle_bytes = IDLE_BYTES
        self.capacity = 0  # pages that the program has reserved
        self.clear()

    def clear(self) -> None:
        """Forget everything. No lease may be used afterwards."""
        self._root = Page(-1)
        self._free = list(reversed(range(self.capacity)))
        self._idle: dict[Page, None] = {}  # least recently used first, so children before their parents

    @property
    def pages_in_use(self) -> int:
        return self.capacity - len(self._free) - len(self._idle)

    def begin_step(self) -> None:
        """The segments of another step follow."""

    def lease(self, prefix: list[int], turns: Turns) -> Lease:
        """Start a sequence with as much of `prefix` as is cached."""
        lease, parent = Lease(), self._root
        while True:
            wanted = prefix[lease.length : lease.length + PAGE_TOKENS]
            matches = [page for page in parent.children if page.tokens == wanted]
            if len(wanted) < PAGE_TOKENS or not matches:
                break
            parent = matches[-1]
            self._join(lease, parent, PAGE_TOKENS)
            lease.shared += 1
        # A page that matches in part can only be overwritten, so it must be of no use to anyone else.
        spare = [page for page in parent.children if not page.users and not page.children]
        best = max(spare, key=lambda page: _common_length(page.tokens, wanted), default=None)
        if best and (common := _common_length(best.tokens, wanted)):
            self._join(lease, best, common)
            self._unlink(best)
        return lease

    def advance(self, lease: Lease, tokens: list[int], length: int) -> tuple[int, int]:
        """Make room for positions up to `length` and count them as written, or raise DeviceError.

        Gives the states that the segment reads and writes. `tokens` are those that may be offered to others.
        """
        while (missing := -(-length // PAGE_TOKENS) - len(lease.pages)) > 0:
            page = Page(self._allocate(missing))
            lease.pages.append(page)
            lease.table += (page.index,)
        lease.length = length
        return EMPTY, 0

    def share(self, lease: Lease, tokens: list[int], length: int) -> None:
        """Offer the full pages among the first `length` positions to other sequences."""
        while (lease.shared + 1) * PAGE_TOKENS <= length:
            self._link(lease, tokens, PAGE_TOKENS)

    def release(self, lease: Lease, tokens: list[int]) -> None:
        """End a sequence, keeping the pages that hold `tokens` for later ones."""
        length = min(lease.length, len(tokens))
        self.share(lease, tokens, length)
        if (rest := length - lease.shared * PAGE_TOKENS) > 0:
            self._link(lease, tokens, rest)
        for page in reversed(lease.pages):
            page.users -= 1
            if page.parent is None:
                self._free.append(page.index)
            elif not page.users:
                self._idle[page] = None

    def _join(self, lease: Lease, page: Page, length: int) -> None:
        self._idle.pop(page, None)
        page.users += 1
        lease.pages.append(page)
        lease.table += (page.index,)
        lease.length += length

    def _link(self, lease: Lease, tokens: list[int], length: int) -> None:
        page, start = lease.pages[lease.shared], lease.shared * PAGE_TOKENS
        page.tokens = tokens[start : start + length]
        page.parent = lease.pages[lease.shared - 1] if lease.shared else self._root
        page.parent.children.append(page)
        lease.shared += 1

    def _unlink(self, page: Page) -> None:
        assert page.parent and not page.children
        page.parent.children.remove(page)
        page.parent = None

    def _allocate(self, missing: int) -> int:
        if not self._free and len(self._idle) * self.page_bytes <= self.idle_bytes:
            try:
                self._grow(missing)
            except DeviceError:
                if not self._idle:
                    raise
        if self._free:
            return self._free.pop()
        page = next(iter(self._idle))
        del self._idle[page]
        self._unlink(page)
        return page.index

    def _grow(self, missing: int) -> None:
        """By a quarter if there is room, since a back end may have to move the cache each time."""
        try:
            self.program.reserve(capacity := self.capacity + max(missing, self.capacity // 4, 4))
        except DeviceError:
            self.program.reserve(capacity := self.capacity + 1)
        self._free.extend(reversed(range(self.capacity, capacity)))
        self.capacity = capacity


def _common_length(a: list[int], b: list[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
