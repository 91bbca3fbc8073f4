"""Layers with no weights that reshape, reduce or convert an array."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from laminax import shapes
from laminax.config import configurable
from laminax.errors import LayerError
from laminax.layers.base import Fn, Layer, PureLayer, frames

Axis = int | Sequence[int] | None


@configurable
def Flatten(n_axes_to_keep: int = 1) -> Layer:
    """Merges every axis after the first `n_axes_to_keep`.

    >>> Flatten()(jnp.zeros((2, 3, 4))).shape
    (2, 12)
    """

    def flatten(x: jax.Array) -> jax.Array:
        if x.ndim <= n_axes_to_keep:
            raise LayerError(f"keeps {n_axes_to_keep} axes, so it needs more than that, got {x.ndim}.")
        return x.reshape(*x.shape[:n_axes_to_keep], math.prod(x.shape[n_axes_to_keep:]))

    return Fn(f"Flatten_keep{n_axes_to_keep}", flatten)


@configurable
def LogSoftmax(axis: int = -1) -> Layer:
    """Logits to log-probabilities."""
    return Fn("LogSoftmax", lambda x: jax.nn.log_softmax(x * 1.0, axis))


@configurable
def Softmax(axis: int = -1) -> Layer:
    """Logits to probabilities."""
    return Fn("Softmax", lambda x: jax.nn.softmax(x * 1.0, axis))


@configurable
def LogSumExp(axis: int = -1) -> Layer:
    """`log(sum(exp(x)))`. The axis stays, with size 1."""
    return Fn("LogSumExp", lambda x: jax.nn.logsumexp(x, axis, keepdims=True))


@configurable
def ArgMax(axis: int = -1) -> Layer:
    """The index of the largest value."""
    return Fn("ArgMax", lambda x: jnp.argmax(x, axis))


@configurable
def Mean(axis: Axis = -1, keepdims: bool = False) -> Layer:
    """The mean along an axis."""
    return Fn("Mean", lambda x: jnp.mean(x, axis, keepdims=keepdims))


@configurable
def Min(axis: Axis = -1, keepdims: bool = False) -> Layer:
    """The smallest value along an axis."""
    return Fn("Min", lambda x: jnp.min(x, axis, keepdims=keepdims))


@configurable
def Max(axis: Axis = -1, keepdims: bool = False) -> Layer:
    """The largest value along an axis."""
    return Fn("Max", lambda x: jnp.max(x, axis, keepdims=keepdims))


@configurable
def Sum(axis: Axis = None, keepdims: bool = False) -> Layer:
    """The sum along an axis, or by default of everything."""
    return Fn("Sum", lambda x: jnp.sum(x, axis, keepdims=keepdims))


@configurable
def Negate() -> Layer:
    """`-x`."""
    return Fn("Negate", lambda x: -x)


@configurable
def StopGradient() -> Layer:
    """`x`, through which no gradient flows."""
    return Fn("StopGradient", lambda x: jax.lax.stop_gradient(x))


@configurable
def ToFloat() -> Layer:
    """`x` as float32."""
    return Fn("ToFloat", lambda x: jnp.asarray(x, jnp.float32))


@configurable
def ThresholdToBinary(threshold: float = 0.5) -> Layer:
    """1 above the threshold and 0 elsewhere, as int32."""
    return Fn("ThresholdToBinary", lambda x: jnp.asarray(x > threshold, jnp.int32))


@configurable
def PrintShape(n_in: int = 1, msg: str = "") -> Layer:
    """Prints the shapes of the top `n_in` values whenever it is run or compiled, and passes them on."""

    def show(inputs: Any) -> Any:
        if not frames.initializer.get():
            print(f"PrintShape: {msg}: {shapes.describe(inputs)}")
        return inputs

    return PureLayer(show, n_in, n_in, f"PrintShape_{n_in}")
