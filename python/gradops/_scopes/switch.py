"""Knows the settings in force, in each thread, asyncio task and generator."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

from gradops import _compat

_GENERATORS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_lock = threading.RLock()  # a generator that is collected may end its block at any time


class Block:
    """An open `with` block."""

    __slots__ = ("generator", "is_open", "owner", "settings", "thread", "within")

    def __init__(self, settings: Any, owner: object) -> None:
        self.settings, self.owner, self.thread, self.is_open = settings, owner, threading.get_ident(), True
        self.generator: FrameType | None = None  # the frame of the generator that has the `with` statement, if one does
        self.within: Sequence[Block] = ()  # the blocks of the generators that were running when this one began


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _generator_at(frame: FrameType | None) -> FrameType | None:
    """`frame` if it is a generator's, else None. Not under `contextmanager`, whose block belongs to the caller."""
    if frame is None or not frame.f_code.co_flags & _GENERATORS:
        return None
    return None if frame.f_back and frame.f_back.f_code.co_filename == contextlib.__file__ else frame


def _of_running_generators(blocks: list[Block]) -> list[Block]:
    of_generators = [block for block in blocks if block.generator]
    running = set(_frames(sys._getframe())) if of_generators else set()
    return [block for block in of_generators if block.generator in running]


class Switch:
    """The open blocks and the installations of one kind: all patches, or all audits."""

    off: Any  # the settings with which this kind does nothing

    def __init__(self) -> None:
        self.open: list[Block] = []  # in all threads
        self.installed: dict[object, Any] = {}  # the settings of each owner, oldest first
        self._seen_here: ContextVar[tuple[Block, ...]] = ContextVar("gradops", default=())
        self._older_threads: list[threading.Thread] = []

    def changed(self, known: Any = None) -> None:
        """Called in the thread where a block or an installation began or ended. `known`: the new settings, if known."""

    def count_recomputation(self, change: int) -> None:
        """Called with 1 as a checkpoint begins to run its forward code again, and with -1 as it ends."""

    def blocks_here(self) -> list[Block]:
        """The open blocks of this thread or task, oldest first. A task inherits those open at its creation."""
        return [block for block in self._seen_here.get() if block.is_open]

    def innermost(self) -> tuple[Block | None, bool]:
        """The block whose settings apply, and whether that answer stays valid if a generator is resumed.

        It is the latest block, except that a running generator ignores blocks that began while it was suspended.
        """
        everywhere, seen_here = list(self.open), self._seen_here.get()
        if len(everywhere) == 1 and seen_here and seen_here[-1] is everywhere[0]:  # asked at each rescue
            return everywhere[0], True
        here = self.blocks_here()
        latest = here[-1] if here else None
        if all(latest and (block is latest or block in latest.within) for block in everywhere if block.generator):
            return latest, True
        running = _of_running_generators(everywhere)  # one may have been resumed by another thread or task
        blocks = [block for block in everywhere if block in here or block in running]
        seen = [b for k, b in enumerate(blocks) if all(older in b.within for older in blocks[:k] if older in running)]
        return seen[-1] if seen else None, False

    def installed_here(self) -> Any:
        """The settings of the latest installation, unless this thread was running before the first."""
        settings = list(self.installed.values())
        is_older = any(thread.ident == threading.get_ident() and thread.is_alive() for thread in self._older_threads)
        return settings[-1] if settings and not is_older else self.off

    def in_force(self) -> Any:
        block, _ = self.innermost()
        return block.settings if block else self.installed_here()

    # A training step may open a block every time, so begin and end have a fast path for when no other block is open.

    @_compat.never_compiled_alone
    def begin(self, settings: Any, owner: object, caller: FrameType | None = None) -> None:
        block = Block(settings, owner)
        if caller is not None and caller.f_code.co_flags & _GENERATORS:
            block.generator = _generator_at(caller)
        with _lock:
            if self.open:
                block.within = _of_running_generators(self.open)
                self._seen_here.set((*self.blocks_here(), block))
            else:
                self._seen_here.set((block,))
            self.open.append(block)
            self.changed(settings if len(self.open) == 1 else None)

    @_compat.never_compiled_alone
    def end(self, owner: object, caller: FrameType | None = None) -> None:
        with _lock:
            block = self.open[0] if len(self.open) == 1 else None
            if block is None or block.owner is not owner or block.thread != threading.get_ident():
                block = self._block_to_end(owner, _generator_at(caller))
            self.open.remove(block)
            block.is_open = False
            block.settings = block.owner = block.generator = None  # a copied context may keep the block alive
            block.within = ()
            self.changed()

    def switched_off(self) -> contextlib.AbstractContextManager[None]:
        return self.in_place_of_all(self.off)

    @contextlib.contextmanager
    def in_place_of_all(self, settings: Any) -> Iterator[None]:
        self.begin(settings, owner := object())
        try:
            yield
        finally:
            self.end(owner)

    def _block_to_end(self, owner: object, generator: FrameType | None) -> Block:
        """The latest open block of the owner. Among several, prefer that of the calling generator or task."""
        here, thread = self._seen_here.get(), threading.get_ident()
        owned = [block for block in reversed(self.open) if block.owner is owner]
        owned = [block for block in owned if block.thread == thread or (generator and block.generator is generator)]
        if not owned:
            raise RuntimeError("gradops: a patch() or audit() block must end in the thread in which it began")
        return max(owned, key=lambda block: (block.generator is generator, block in here))

    def install(self, settings: Any, owner: object) -> None:
        with _lock:
            threads = self._older_threads if self.installed else threading.enumerate()
            self._older_threads = [thread for thread in threads if thread.ident != threading.get_ident()]
            self.installed.setdefault(owner, settings)
            self.changed()

    def undo(self, owner: object) -> None:
        with _lock:
            if owner in self.installed:
                del self.installed[owner]
                self.changed()
