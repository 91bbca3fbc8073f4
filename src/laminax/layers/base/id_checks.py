"""Refusing ids that are out of range, even inside compiled code, which cannot raise.

There a bad id gives NaN, and whoever compiled the call can collect the ranges and check them afterwards.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from laminax.errors import LayerError
from laminax.layers.base import blame, frames


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class IdRange:
    extremes: jax.Array
    limit: int = dataclasses.field(metadata={"static": True})
    noun: str = dataclasses.field(metadata={"static": True})
    subject: str = dataclasses.field(metadata={"static": True})
    built_at: str = dataclasses.field(metadata={"static": True})


_collector: ContextVar[tuple[list[IdRange], Any] | None] = ContextVar("collector", default=None)


def require_ids(ids: jax.Array, limit: int, noun: str) -> None:
    """Called from `forward`: every id lies in `range(limit)`. `noun` is "token id", say."""
    call, collector = frames.call.get(), _collector.get()
    if call is None or ids.size == 0:
        return
    extremes = jnp.stack([ids.min(), ids.max()])
    is_known = not frames.has_tracers(extremes)
    # A value from inside a scan or the like cannot leave it.
    if is_known or (collector and collector[1] == get_opaque_trace_state()):
        found = IdRange(extremes, limit, noun, blame.subject(call.layer), call.layer._built_at)
        if is_known:
            raise_if_outside([found])
        elif collector:
            collector[0].append(found)


@contextlib.contextmanager
def collecting() -> Iterator[list[IdRange]]:
    """Gathers the ranges that the traced calls in the block meet, to be returned from the trace."""
    ranges: list[IdRange] = []
    with frames.setting(_collector, (ranges, get_opaque_trace_state())):
        yield ranges


def raise_if_outside(ranges: Iterable[IdRange]) -> None:
    for found in ranges:
        ids = jax.device_get(found.extremes)
        if ids.min() < 0 or ids.max() >= found.limit:
            culprit = ids.min() if ids.min() < 0 else ids.max()
            problem = LayerError(
                f"got {found.noun} {culprit}, but has only {found.limit}, from 0 to {found.limit - 1}."
            )
            raise blame.located(problem, found.subject, found.built_at)
