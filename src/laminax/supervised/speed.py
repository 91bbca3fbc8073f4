"""How fast a run is going."""

import time

import jax

from laminax.supervised.feeds import Batch
from laminax.supervised.objective import count_rows


class Speedometer:
    """Counts steps, and tokens if a batch starts with sequences of integers, or else examples."""

    def __init__(self, sample_batch: Batch) -> None:
        first = jax.tree.leaves(sample_batch)[0]
        self._counts_tokens = first.ndim == 2 and first.dtype.kind in "iu" and first.dtype.itemsize > 1
        self.reset()

    def reset(self) -> None:
        """The clock starts at the next step, so time spent evaluating is not counted."""
        self._n_steps, self._n_items, self._started_at = 0, 0, 0.0

    def count(self, batch: Batch) -> None:
        if not self._n_steps:
            self._started_at = time.perf_counter()
        self._n_steps += 1
        self._n_items += jax.tree.leaves(batch)[0].size if self._counts_tokens else count_rows(batch)

    def rates(self) -> dict[str, float]:
        if not self._n_steps:
            return {}
        seconds = time.perf_counter() - self._started_at
        unit = "tokens" if self._counts_tokens else "examples"
        return {f"{unit}_per_second": self._n_items / seconds, "steps_per_second": self._n_steps / seconds}
