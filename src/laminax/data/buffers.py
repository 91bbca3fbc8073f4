"""Stages that read ahead: to mix examples, or to have the next one ready."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.data.streams import Example, Stage, State, Stream, restore, state_of


@configurable
def Shuffle(queue_size: int = 1024, *, seed: int = 0) -> Stage:
    """Mixes a stream by drawing each example at random from the next `queue_size`.

    >>> sorted(Shuffle(3)(range(5)))
    [0, 1, 2, 3, 4]
    """
    require_counts("Shuffle", queue_size=queue_size)
    require_counts("Shuffle", seed=seed, least=0)
    return lambda stream: Shuffled(stream, queue_size, seed)


def shuffle(samples: Iterable[Example], queue_size: int, *, seed: int = 0) -> Iterator[Example]:
    """`Shuffle`, applied to a stream."""
    return Shuffle(queue_size, seed=seed)(samples)


class Shuffled(Stream):
    def __init__(self, stream: Iterable[Example], queue_size: int, seed: int) -> None:
        super().__init__(stream)
        self._queue_size = queue_size
        self._queue: list[Example] = []
        self._rng = np.random.default_rng(seed)

    def __next__(self) -> Example:
        queue = self._queue
        queue += map(self._hold, itertools.islice(self._upstreams[0], max(self._queue_size - len(queue), 0)))
        if not queue:
            raise StopIteration
        index = self._rng.integers(len(queue))
        queue[index], queue[-1] = queue[-1], queue[index]
        return queue.pop()

    def _save(self) -> State:
        return {"queue": list(self._queue), "rng": self._rng.bit_generator.state}

    def _restore(self, state: State) -> None:
        self._queue = list(state["queue"])
        self._rng.bit_generator.state = state["rng"]


@configurable
def Prefetch(n_prefetch: int = 2) -> Stage:
    """Prepares the next `n_prefetch` items in a thread. An error is raised where its item would have come.

    The thread ends with the stream: when it runs out, fails, is closed or is no longer referred to.

    >>> list(Prefetch()(range(3)))
    [0, 1, 2]
    """
    require_counts("Prefetch", n_prefetch=n_prefetch)
    return lambda stream: Prefetched(stream, n_prefetch)


class Prefetched(Stream):
    """Its state is the upstream's at the last item consumed, so adding it keeps saved positions valid."""

    def __init__(self, stream: Iterable[Example], n_prefetch: int) -> None:
        super().__init__(stream)
        self._n_prefetch = n_prefetch
        self._state = state_of(self._upstreams[0])
        self._worker: ThreadPoolExecutor | None = None
        self._ahead: deque[Future[tuple[Example, Any]]] = deque()
        self._closed = False

    def __next__(self) -> Example:
        if self._closed:
            raise StopIteration
        self._worker = self._worker or ThreadPoolExecutor(1, "laminax-prefetch")
        while len(self._ahead) <= self._n_prefetch:
            self._ahead.append(self._worker.submit(_fetch, self._upstreams[0]))
        try:
            item, self._state = self._ahead[0].result()
        except Exception:  # The end of the data too.
            self.close()
            raise
        self._ahead.popleft()
        return item

    def get_state(self) -> Any:
        return self._state

    def set_state(self, state: Any) -> None:
        self._stop()
        restore(self._upstreams[0], state)
        self._state, self._closed = state, False

    def close(self) -> None:
        self._stop()
        self._closed = True
        super().close()

    def _stop(self) -> None:
        if self._worker:
            self._worker.shutdown(cancel_futures=True)
        self._worker = None
        self._ahead.clear()


def _fetch(stream: Iterator[Example]) -> tuple[Example, Any]:
    """Not a method: the thread must hold no reference to the stream that owns it."""
    return next(stream), state_of(stream)
