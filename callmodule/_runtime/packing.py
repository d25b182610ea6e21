"""The budget for packed weights. An executable that gets no share of it packs them anew in each call."""

import os
import threading
import weakref

from callmodule._core.log import log
from callmodule._xla import releases
from callmodule._xla.client import Devices
from callmodule.errors import CallModuleError

_MOST_FOR_COPIES = 256 << 20
"""Where each executable has its own packed copy, one model may have two copies, or as many as fit in this."""
_lock = threading.Lock()
_all: "weakref.WeakSet[Reservation]" = weakref.WeakSet()


class Reservation:
    """The memory of one packed copy. It is given back when the last executable that holds this is gone."""

    def __init__(self, size: int) -> None:
        self.size = size


class Packing:
    """One model's share."""

    def __init__(self, size: int, devices: Devices) -> None:
        self._size = size
        self._budget = _budget(devices) if size else 0
        self._copies: weakref.WeakSet[Reservation] = weakref.WeakSet()

    def reserve(self) -> Reservation | None:
        """For one more executable. None if there is no room, or nothing to pack."""
        if not self._size:
            return None
        with _lock:
            own = list(self._copies)
            if own and releases.SHARES_PACKED_WEIGHTS:
                return own[0]
            has_room = self._size + sum(other.size for other in _all) <= self._budget
            if not has_room or len(own) >= max(2, _MOST_FOR_COPIES // self._size):
                log.debug("there is no room to keep %d more bytes of weights packed", self._size)
                return None
            reservation = Reservation(self._size)
            self._copies.add(reservation)
            _all.add(reservation)
            return reservation


def _budget(devices: Devices) -> int:
    """The bytes for all the models of the process."""
    if not (given := os.environ.get("CALLMODULE_PACK_SIZE")):
        return (devices.memory_limit() or 4 << 30) // 4
    if not given.isdecimal():
        raise CallModuleError(f"CALLMODULE_PACK_SIZE must be a number of bytes, not {given!r}")
    return int(given)
