"""What a process's requests share: a count of retries, and the means to call them off."""

import threading

_lock = threading.Lock()
_count = 0
_thread = threading.local()
_NEVER = threading.Event()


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


def end_with(stopped: threading.Event) -> None:
    """Make this thread's requests, and its waits between them, end once `stopped` is set."""
    _thread.stopped = stopped


def stopped() -> threading.Event:
    return getattr(_thread, "stopped", _NEVER)
