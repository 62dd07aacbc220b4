"""Knows the settings in force, in each thread, asyncio task and generator."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from gradops import _compat
from gradops._scopes.overrides import Override, acquire, release

_lock = threading.RLock()


@dataclass(eq=False)
class Block:
    """An open `with` block."""

    settings: Any
    owner: object
    generator: FrameType | None  # the frame of the generator that has the `with` statement, if one does
    within: list["Block"]  # the blocks of the generators that were running when this one began
    thread: int = field(default_factory=threading.get_ident)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _generator_at(frame: FrameType | None) -> FrameType | None:
    """The frame, if it is a generator's. One under `contextmanager` does not count: it lends its block."""
    if frame is None or not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        return None
    return None if frame.f_back and frame.f_back.f_code.co_filename == contextlib.__file__ else frame


def _of_running_generators(blocks: list[Block]) -> list[Block]:
    of_generators = [block for block in blocks if block.generator]
    running = set(_frames(sys._getframe())) if of_generators else set()
    return [block for block in of_generators if block.generator in running]


class Switch:
    """The open blocks and the installations of one kind: all patches, or all audits."""

    off: Any  # the settings with which this kind does nothing
    overrides: tuple[Override, ...] = ()  # in force while any block or installation is
    while_installed: tuple[Override, ...] = ()

    def __init__(self) -> None:
        self.open: list[Block] = []  # in all threads
        self.installed: dict[object, Any] = {}  # the settings of each owner, oldest first
        self._seen_here: ContextVar[tuple[Block, ...]] = ContextVar("gradops", default=())
        self._older_threads: list[threading.Thread] = []

    def changed(self) -> None:
        """Called in the thread in which a block or an installation has begun or ended."""

    @property
    def is_idle(self) -> bool:
        return not self.open and not self.installed

    def blocks_here(self) -> list[Block]:
        """Those of this thread or task, oldest first. A task also sees those that were open where it was created."""
        return [block for block in self._seen_here.get() if block in self.open]

    def innermost(self) -> tuple[Block | None, bool]:
        """The block that decides, and whether it would still do so if a generator were resumed.

        That is the latest, but a running generator does not see the blocks that began while it was suspended.
        """
        blocks = self.blocks_here()
        if not blocks or all(block in blocks[-1].within for block in blocks[:-1] if block.generator):
            return blocks[-1] if blocks else None, True
        running = _of_running_generators(blocks)
        seen = (b for k, b in enumerate(blocks) if all(older in b.within for older in blocks[:k] if older in running))
        return list(seen)[-1], False

    def installed_here(self) -> Any:
        """The settings of the latest installation, unless this thread was running before the first."""
        settings = list(self.installed.values())
        is_older = any(thread.ident == threading.get_ident() and thread.is_alive() for thread in self._older_threads)
        return settings[-1] if settings and not is_older else self.off

    def in_force(self) -> Any:
        block, _ = self.innermost()
        return block.settings if block else self.installed_here()

    @_compat.never_compiled_alone
    def begin(self, settings: Any, owner: object, caller: FrameType | None = None) -> None:
        with _lock:
            older = self.blocks_here()
            block = Block(settings, owner, _generator_at(caller), _of_running_generators(older))
            self._seen_here.set((*older, block))
            self.open.append(block)
            acquire(self.overrides)
            self.changed()

    @_compat.never_compiled_alone
    def end(self, owner: object, caller: FrameType | None = None) -> None:
        """Ends the owner's latest block. If it has several, a generator ends its own, and so does a task."""
        with _lock:
            generator, here = _generator_at(caller), self._seen_here.get()
            owned = [
                block
                for block in reversed(self.open)
                if block.owner is owner
                and (block.thread == threading.get_ident() or (generator and block.generator is generator))
            ]
            if not owned:
                raise RuntimeError("gradops: a patch() or audit() block must end in the thread in which it began")
            block = max(owned, key=lambda block: (block.generator is generator, block in here))
            block.generator, block.within = None, []
            self.open.remove(block)
            self._seen_here.set(tuple(self.blocks_here()))
            release(self.overrides)
            self.changed()

    def install(self, settings: Any, owner: object) -> None:
        with _lock:
            threads = self._older_threads if self.installed else threading.enumerate()
            self._older_threads = [thread for thread in threads if thread.ident != threading.get_ident()]
            if owner not in self.installed:
                self.installed[owner] = settings
                acquire(self.overrides + self.while_installed)
            self.changed()

    def undo(self, owner: object) -> None:
        with _lock:
            if owner in self.installed:
                del self.installed[owner]
                release(self.overrides + self.while_installed)
                self.changed()
