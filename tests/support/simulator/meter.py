"""Counting the work that the simulated device is given."""

import gc
from collections import Counter
from contextlib import contextmanager


class Meter:
    def __init__(self):
        self.allocated = 0
        """The bytes that live tensors hold now."""
        self._is_paused = False
        self.reset()

    def in_use(self) -> int:
        """`allocated`, once the tensors that only a reference cycle keeps alive are freed."""
        gc.collect()
        return self.allocated

    def reset(self):
        self.kernels = Counter()
        """Launches, by operator."""
        self.waits = Counter()
        """The times that the host waited for the device, by operator. A blocking upload is such a wait too."""
        self.attention = Counter()
        """Forward calls of attention, as "masked" or "unmasked". FlashAttention takes only the unmasked ones."""
        self.peak = self.allocated

    def launch(self, name):
        if not self._is_paused:
            self.kernels[name] += 1

    def wait(self, name):
        if not self._is_paused:
            self.waits[name] += 1

    def allocate(self, size):
        self.allocated += size
        if not self._is_paused:
            self.peak = max(self.peak, self.allocated)

    def free(self, size):
        self.allocated -= size

    @contextmanager
    def paused(self):
        """For the inner steps of what is one kernel on a GPU."""
        was_paused = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = was_paused


meter = Meter()
