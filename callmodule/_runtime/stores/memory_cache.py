"""The executables that a model keeps loaded."""

import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from callmodule._core.log import log
from callmodule._formats.records import StoredExecutable
from callmodule._runtime.compiles import Limit
from callmodule._runtime.executable import Executable

DEFAULT_COUNT = 128
PROCESS_BYTES = 48 << 20
"""The bound on code, for all models together. A kernel takes up to three of a process's 65,000 memory mappings."""
_MOST_RECENT = 32

_clock = itertools.count(1)
"""Its next number marks an executable as just used, with no lock."""
_lock = threading.Lock()
_caches: "weakref.WeakSet[MemoryCache]" = weakref.WeakSet()


class Family:
    """What a loaded model shares with those that `bind` makes from it."""

    def __init__(self, limit: Limit | None = None) -> None:
        self.limit = limit or Limit()
        self.compiles = self.disk_hits = self.memory_hits = 0
        self.recent: dict[str, StoredExecutable] = {}
        """With no disk cache, the code that saves a compile when other weights are bound."""

    def count_executables(self) -> int:
        with _lock:
            return sum(len(cache) for cache in _caches if cache.family is self)

    def remember(self, key: str, stored: StoredExecutable) -> None:
        self.recent = dict([*self.recent.items(), (key, stored)][-_MOST_RECENT:])


class MemoryCache:
    def __init__(self, max_count: int, family: Family) -> None:
        self.family = family
        self.changes = 0
        """It grows whenever an executable comes or goes."""
        self._max_count = max_count
        self._entries: dict[Hashable, Executable] = {}
        self._pinned: set[Hashable] = set()
        self._building: dict[Hashable, threading.Lock] = {}
        with _lock:
            _caches.add(self)

    def __len__(self) -> int:
        return len(self._entries)

    def peek(self, key: Hashable) -> Executable | None:
        return self._entries.get(key)

    def get(self, key: Hashable, build: Callable[[], Executable]) -> Executable:
        """The executable for `key`. Of the threads that miss it together, one builds it and the others wait."""
        while (found := self._entries.get(key)) is None:
            mine = threading.Lock()
            with mine:
                building = self._building.setdefault(key, mine)
                if building is mine:
                    try:
                        return self._entries.get(key) or self._add(key, build())
                    finally:
                        del self._building[key]
            with building:
                pass
        self.touch(found)
        return found

    def pin(self, keys: Iterable[Hashable]) -> None:
        """The executables for `keys`, now or once they are built, are never evicted and count against no bound."""
        with _lock:
            self._pinned.update(keys)

    def touch(self, executable: Executable) -> None:
        self.family.memory_hits += 1
        if log.isEnabledFor(logging.DEBUG):
            log.debug("memory cache hit for the shapes %s", executable.request.shapes)
        executable.last_used = next(_clock)

    def has_room_for(self, size: int) -> bool:
        """Whether one more executable of this size would evict none."""
        with _lock:
            used = sum(entry.executable.size for entry in _evictable(_caches))
            return len(_evictable([self])) + len(self._building) < self._max_count and used + size <= PROCESS_BYTES

    def items(self) -> list[tuple[Any, Executable]]:
        with _lock:
            return list(self._entries.items())

    def _add(self, key: Hashable, executable: Executable) -> Executable:
        executable.last_used = next(_clock)
        with _lock:
            self._entries[key] = executable
            self.changes += 1
            while len(own := _evictable([self])) > self._max_count:
                _evict(own)
            everywhere = _evictable(_caches)
            excess = sum(entry.executable.size for entry in everywhere) - PROCESS_BYTES
            while excess > 0 and len(everywhere) > 1:
                excess -= _evict(everywhere).size
        return executable


class _Entry(NamedTuple):
    cache: MemoryCache
    key: Hashable
    executable: Executable


def _evictable(caches: Iterable[MemoryCache]) -> list[_Entry]:
    return [
        _Entry(cache, key, executable)
        for cache in caches
        for key, executable in cache._entries.items()
        if key not in cache._pinned
    ]


def _evict(entries: list[_Entry]) -> Executable:
    """Drop the least recently used of `entries`, from the list and from its cache."""
    oldest = min(entries, key=lambda entry: entry.executable.last_used)
    entries.remove(oldest)
    log.debug("evicted the executable for the shapes %s from memory", oldest.executable.request.shapes)
    del oldest.cache._entries[oldest.key]
    oldest.cache.changes += 1
    return oldest.executable
