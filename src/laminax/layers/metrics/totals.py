"""Losses and metrics as totals that add up over batches, so that no result depends on the batch size."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from laminax import shapes
from laminax.errors import LayerError
from laminax.layers import precision
from laminax.layers.base import Layer, PureLayer
from laminax.layers.combinators import Serial
from laminax.layers.combinators.stack import as_stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Totals:
    """What a metric counted. Those of two batches add, leaf by leaf, to those of both."""

    sum: Any
    weight: Any


def mean_of(totals: Totals) -> jax.Array:
    """The weighted mean, or zero if nothing had weight."""
    return totals.sum / jnp.where(totals.weight == 0, 1, totals.weight)


def sum_of(totals: Totals) -> jax.Array:
    return totals.sum


class Metric(PureLayer):
    """A scalar computed in two steps: `count` gives `Totals` from the inputs, and `finish` the value.

    >>> def count(x):
    ...     return Totals(jnp.sum(x * x), x.size)
    >>> root_mean_square = Metric("RMS", count, 1, finish=lambda totals: (totals.sum / totals.weight) ** 0.5)
    >>> float(root_mean_square(jnp.full(4, 3.0)))
    3.0

    By default `finish` gives `sum / weight`, or zero if nothing had weight.
    """

    def __init__(
        self, name: str, count: Callable[..., Totals], n_in: int, *, finish: Callable[[Totals], Any] = mean_of
    ) -> None:
        super().__init__(lambda inputs: finish(count(*as_stack(inputs))), n_in, name=name)
        self.count, self.finish = count, finish


def weighted(values: jax.Array, weights: jax.Array | None = None) -> Totals:
    """The totals of a weighted mean. A value of weight zero counts for nothing, even if it is not finite."""
    values = precision.widened(values)
    if weights is None:
        return Totals(values.sum(), jnp.float32(values.size))
    weights = like(weights, values, "weights", may_broadcast=True).astype(values.dtype)
    return Totals(jnp.where(weights != 0, values * weights, 0).sum(), weights.sum())


def like(array: Any, model: jax.Array, noun: str, may_broadcast: bool = False) -> jax.Array:
    """`array` in the shape of `model`. Left alone, `[n]` against `[n, 1]` would silently be `[n, n]`."""
    array = jnp.asarray(array)
    if [size for size in array.shape if size != 1] == [size for size in model.shape if size != 1]:
        return array.reshape(model.shape)
    sizes = zip(reversed(array.shape), reversed(model.shape), strict=False)
    if may_broadcast and array.ndim <= model.ndim and all(size in (1, wanted) for size, wanted in sizes):
        return jnp.broadcast_to(array, model.shape)
    raise LayerError(f"needs {noun} of shape {list(model.shape)}, got {shapes.describe(array)}.")


def counting(layer: Layer) -> tuple[Layer, Callable[[Totals], Any] | None]:
    """A layer with the same weights that gives `Totals`, and the function that finishes them.

    A `Serial` inherits from its last layer. Any other layer comes back as it is, with no function.
    """
    if isinstance(layer, Metric):
        counter = PureLayer(lambda inputs: layer.count(*as_stack(inputs)), layer.n_in, name=layer.name)
        counter._built_at = layer._built_at
        return counter, layer.finish
    if type(layer) is Serial and layer.sublayers:
        counter_of_last, finish = counting(layer.sublayers[-1])
        if finish:
            return Serial(layer.sublayers[:-1], counter_of_last, name=layer.name), finish
    return layer, None
