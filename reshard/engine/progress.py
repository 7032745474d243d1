"""Progress, as log records: frequent ones for a bar, and a plain line now and then."""

import logging
import time

from reshard.units import show_size

log = logging.getLogger("reshard.progress")

_BAR_EVERY_S = 0.1
_LINE_EVERY_S = 5.0


class Progress:
    """Each record has the attributes `done` and `total`, in bytes. The frequent ones have the level DEBUG."""

    def __init__(self, verb: str, total: int, done: int = 0) -> None:
        self.verb, self.total, self.done, self._before = verb, total, done, done
        self._started = self._bar_at = self._line_at = time.monotonic()

    def advance(self, nbytes: int) -> None:
        self.done += nbytes
        now = time.monotonic()
        if now - self._bar_at < _BAR_EVERY_S and self.done < self.total:
            return
        is_line, self._bar_at = now - self._line_at >= _LINE_EVERY_S, now
        self._line_at = now if is_line else self._line_at
        rate = (self.done - self._before) / max(now - self._started, 1e-6)
        # The first small files say nothing about the rate.
        is_steady = 200 * (self.done - self._before) > self.total
        log.log(
            logging.INFO if is_line else logging.DEBUG,
            "%s %s of %s (%d%%), %s/s, %s left",
            self.verb,
            show_size(self.done),
            show_size(self.total),
            100 * self.done // max(1, self.total),
            show_size(rate),
            f"{(self.total - self.done) / rate:.0f} s" if is_steady else "an unknown time",
            extra={"done": self.done, "total": self.total},
        )
