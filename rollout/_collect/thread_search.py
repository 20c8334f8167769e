"""How many threads the policy should have."""

import math

_QUICK_BATCH_SECONDS = 1e-3  # too little work for more threads to help
_GAIN = 1.1  # that more threads must bring
_MOST_PATIENCE = 64  # windows between trials


class ThreadSearch:
    """Finds the best count by trial. A large network leaves the workers' cores idle after all."""

    def __init__(self, least: int, most: int) -> None:
        self.threads = self._best = self._least = least
        self._most = most
        self._best_rate = 0.0
        self._upwards = True
        self._wait = self._patience = 1

    def observe(self, rate: float, batch_seconds: float) -> None:
        """Take the rows per second of a window on `threads`, and choose those for the next."""
        if self.threads != self._best:
            gain = _GAIN if self._upwards else 1 / _GAIN
            if rate > gain * self._best_rate:
                self._best, self._patience = self.threads, 1
            else:
                self._upwards = not self._upwards
                self._patience = min(4 * self._patience, _MOST_PATIENCE)
            self.threads = self._best
            self._wait = math.ceil(self._patience * max(1, self._best_rate / rate))  # by its cost
        elif self._best > self._least or batch_seconds > _QUICK_BATCH_SECONDS:
            self._best_rate, self._wait = rate, self._wait - 1
            if self._wait <= 0:
                self._upwards = self._best < self._most and (
                    self._upwards or self._best == self._least
                )
                step = 2 * self._best if self._upwards else self._best // 2
                self.threads = min(max(step, self._least), self._most)
