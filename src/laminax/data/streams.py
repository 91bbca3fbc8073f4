"""Iterators that can say where they are, and go back there.

A state is nested dicts, lists, tuples, JSON scalars and NumPy arrays, and is never changed once taken.
It is None when the position cannot be stored, as behind a plain generator. Checkpoints hold these states, so
the names of the `Stream` classes and the keys that they save are part of the stored format.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from laminax.errors import DataError

Example = Any
State = dict[str, Any]
Stage = Callable[[Iterable[Example]], Iterator[Example]]


class Source(Protocol):
    """Starts a stream. It ignores its argument, so that it can stand first in a `Serial`."""

    def __call__(self, stream: Any = None, /) -> Iterator[Example]: ...


def state_of(stream: Iterable[Example]) -> Any:
    """The state of any iterator; None if it has none."""
    return stream.get_state() if hasattr(stream, "get_state") else None


def restore(stream: Iterable[Example], state: Any) -> None:
    if not hasattr(stream, "set_state"):
        raise other_pipeline(f"this one holds a {type(stream).__name__}, which has no set_state")
    stream.set_state(state)


class Stream(Iterator[Example]):
    """A resumable iterator over `upstreams`. One that remembers anything adds `_save` and `_restore`."""

    def __init__(self, *upstreams: Iterable[Example]) -> None:
        if any(upstream is None for upstream in upstreams):
            raise DataError(
                "A data stage got no stream. Put a source, such as Examples, first in the Serial."
            )
        self._upstreams: list[Any] = [iter(upstream) for upstream in upstreams]
        self._storable = True

    def get_state(self) -> State | None:
        """The position after the last item given out."""
        upstreams = [state_of(upstream) for upstream in self._upstreams]
        if not self._storable or any(state is None for state in upstreams):
            return None
        return {"stage": type(self).__name__, "upstreams": upstreams, **self._save()}

    def set_state(self, state: State) -> None:
        """Goes to a position that this pipeline, or a fresh copy of it, gave."""
        saved = state.get("stage") if isinstance(state, dict) else None
        if saved != type(self).__name__ or len(state["upstreams"]) != len(self._upstreams):
            raise other_pipeline(f"it has the stage {saved} where this one has {type(self).__name__}")
        for upstream, upstream_state in zip(self._upstreams, state["upstreams"], strict=True):
            restore(upstream, upstream_state)
        self._restore(state)

    def close(self) -> None:
        """Ends any thread upstream now, without waiting for the garbage collector."""
        for upstream in self._upstreams:
            if isinstance(upstream, Stream):
                upstream.close()

    def _save(self) -> State:
        return {}

    def _restore(self, state: State) -> None:
        pass

    def _hold(self, example: Example) -> Example:
        """Marks an example that will be part of the state."""
        self._storable = self._storable and _is_storable(example)
        return example


def other_pipeline(difference: str) -> DataError:
    return DataError(f"The saved data position belongs to another pipeline: {difference}.")


def _is_storable(value: Any) -> bool:
    """A checkpoint takes exact types only: not a member of an enum, nor a masked array."""
    if value is None or type(value) in (str, np.str_, bool, int, float):
        return True
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return value.dtype.kind in "biuf"
    if type(value) is dict:
        return all(type(key) is str and _is_storable(part) for key, part in value.items())
    return type(value) in (tuple, list) and all(map(_is_storable, value))


class Indexed(Stream):
    """`item_at(0)`, `item_at(1)` and so on: `length` of them, or without end."""

    def __init__(self, item_at: Callable[[int], Example], length: int | None = None) -> None:
        super().__init__()
        self._item_at, self._length, self._position = item_at, length, 0

    def __next__(self) -> Example:
        if self._length is not None and self._position >= self._length:
            raise StopIteration
        item = self._item_at(self._position)
        self._position += 1
        return item

    def _save(self) -> State:
        return {"position": self._position}

    def _restore(self, state: State) -> None:
        self._position = state["position"]


class Mapped(Stream):
    """`function` of each example."""

    def __init__(self, stream: Iterable[Example], function: Callable[[Example], Example]) -> None:
        super().__init__(stream)
        self._function = function

    def __next__(self) -> Example:
        example = next(self._upstreams[0])
        try:
            return self._function(example)
        except StopIteration as error:  # It would pass for the end of the data.
            raise RuntimeError(f"{self._function} raised StopIteration") from error


class Filtered(Stream):
    """The examples that `keep` accepts."""

    def __init__(self, stream: Iterable[Example], keep: Callable[[Example], bool]) -> None:
        super().__init__(stream)
        self._keep = keep

    def __next__(self) -> Example:
        return next(example for example in self._upstreams[0] if self._keep(example))


def numbered(stream: Iterable[Example]) -> Stream:
    """Like `enumerate`, but resumable."""
    return Zipped(Indexed(int), stream)


class Zipped(Stream):
    def __next__(self) -> tuple[Example, ...]:
        return tuple([next(upstream) for upstream in self._upstreams])
