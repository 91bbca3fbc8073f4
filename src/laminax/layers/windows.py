"""Sliding windows over the axes between the batch and the channels, for convolution and pooling."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laminax.errors import ConfigError, LayerError

Padding = str | Sequence[tuple[int, int]]


class Window(NamedTuple):
    """A window's size and stride along each axis, and "VALID", "SAME" or a `(before, after)` for each."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Any

    def widths(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """The cells of padding before and after axes of these sizes."""
        if self.padding == "SAME":
            totals = [
                max(-size % stride + extent - stride, 0)
                for size, extent, stride in zip(sizes, self.shape, self.strides, strict=True)
            ]
            return [(total // 2, total - total // 2) for total in totals]
        widths = [(0, 0)] * len(sizes) if self.padding == "VALID" else list(self.padding)
        if any(size + sum(it) < extent for size, it, extent in zip(sizes, widths, self.shape, strict=True)):
            raise LayerError(
                f"has a window of {list(self.shape)}, which does not fit in an input of {list(sizes)}.",
                'Use a larger input, a smaller window, or padding="SAME".',
            )
        return widths

    def pad(self, x: jax.Array, value: Any = 0) -> jax.Array:
        return jnp.pad(x, [(0, 0), *self.widths(x.shape[1:-1]), (0, 0)], constant_values=value)

    def cells(self, padded: jax.Array) -> list[jax.Array]:
        """For each cell of the window, in row-major order, what it holds at every place."""
        spans = [size - extent + 1 for size, extent in zip(padded.shape[1:-1], self.shape, strict=True)]

        def at(offsets: tuple[int, ...]) -> jax.Array:
            ends = [offset + span for offset, span in zip(offsets, spans, strict=True)]
            limits = (padded.shape[0], *ends, padded.shape[-1])
            return jax.lax.slice(padded, (0, *offsets, 0), limits, (1, *self.strides, 1))

        return [at(offsets) for offsets in itertools.product(*map(range, self.shape))]


def checked_window(
    layer: str, shape: Any, strides: Any, padding: Padding, n_axes: int | None = None
) -> Window:
    """A window from a user's arguments. No `strides` means 1, and a lone number serves every axis."""
    shape = per_axis(layer, "window size", shape, n_axes)
    strides = per_axis(layer, "stride", 1 if strides is None else strides, len(shape))
    if isinstance(padding, str) and padding.upper() in ("VALID", "SAME"):
        return Window(shape, strides, padding.upper())
    if np.shape(np.array(padding, object)) != (len(shape), 2):
        raise ConfigError(
            f'{layer} needs padding "VALID", "SAME" or {len(shape)} pairs (before, after), got {padding!r}.'
        )
    return Window(shape, strides, tuple((before, after) for before, after in np.array(padding).tolist()))


def per_axis(layer: str, noun: str, sizes: Any, n_axes: int | None) -> tuple[int, ...]:
    listed = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) * (n_axes or 0)
    is_positive = all(hasattr(size, "__index__") and size > 0 for size in listed)
    if not listed or not is_positive or len(listed) != (n_axes or len(listed)):
        axes = f"each of its {n_axes} axes" if n_axes else "each axis, such as (2, 2)"
        raise ConfigError(f"{layer} needs a {noun} of at least 1 for {axes}; got {sizes!r}.")
    return listed


def with_one_batch_axis(x: jax.Array, n_axes: int) -> tuple[jax.Array, tuple[int, ...]]:
    """The input with every axis before the window's and the channels merged, and those axes' sizes."""
    if x.ndim < n_axes + 2:
        raise LayerError(
            f"needs a batch axis, {n_axes} for its window and one for channels, but got {x.ndim} axes.",
            "Data with no channels needs an axis of size 1 for them: x[..., None].",
        )
    n_leading = x.ndim - n_axes - 1
    return jax.lax.collapse(x, 0, n_leading), x.shape[:n_leading]
