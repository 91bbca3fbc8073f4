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
    if (call := frames.call.get()) and ids.size:
        extremes = jnp.stack([ids.min(), ids.max()])
        pass_on([IdRange(extremes, limit, noun, blame.subject(call.layer), call.layer._built_at)])


def pass_on(ranges: list[IdRange]) -> None:
    """Checks ranges that are known, and gives traced ones to whoever is collecting in this same trace."""
    collector = _collector.get()
    if not frames.has_tracers(ranges):
        raise_if_outside(ranges)
    elif collector and collector[1] == get_opaque_trace_state():
        collector[0].extend(ranges)


@contextlib.contextmanager
def collecting() -> Iterator[list[IdRange]]:
    """Gathers the ranges that the traced calls in the block meet, to be returned from the trace."""
    ranges: list[IdRange] = []
    with frames.setting(_collector, (ranges, get_opaque_trace_state())):
        yield ranges


def raise_if_outside(ranges: Iterable[IdRange]) -> None:
    for found in ranges:
        ids = jax.device_get(found.extremes)
        if ids.size and (ids.min() < 0 or ids.max() >= found.limit):
            culprit = ids.min() if ids.min() < 0 else ids.max()
            problem = LayerError(
                f"got {found.noun} {culprit}, but has only {found.limit}, from 0 to {found.limit - 1}."
            )
            raise blame.located(problem, found.subject, found.built_at)
