"""How many requests this process has retried."""

import threading

_lock = threading.Lock()
_count = 0


def record() -> None:
    global _count
    with _lock:
        _count += 1


def take() -> int:
    """The retries since the last call."""
    global _count
    with _lock:
        count, _count = _count, 0
    return count
