"""One object for each distinct expression, so that equality is identity."""

import os
import threading
from typing import Any
from weakref import WeakValueDictionary

_objects: WeakValueDictionary[object, Any] = WeakValueDictionary()
# Widgets edit graphs from other threads than cells do.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

find = _objects.get


def share[Item](identity: object, candidate: Item) -> Item:
    """`candidate`, unless another thread has made its twin first."""
    with _lock:
        return _objects.setdefault(identity, candidate)
