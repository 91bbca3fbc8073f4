"""Running a model so that a second-order optimizer can see inside it."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from laminax import ops
from laminax.errors import ConfigError
from laminax.fastmath import random
from laminax.layers import Conv, ConvTranspose, Dense, Layer, PureLayer, Serial
from laminax.layers.base import tree
from laminax.layers.base.calls import Named
from laminax.ops.windows import with_one_batch_axis
from laminax.optimizers.curvature import LinearMap, Moments, Pass
from laminax.supervised.feeds import Batch
from laminax.supervised.objective import Objective, count_rows
from laminax.trees import Tree


def linear_maps(model: Layer) -> dict[LinearMap, Layer]:
    """The plain `Dense` and convolution layers, except those inside a custom backward pass."""
    hidden = {id(it) for layer in tree.layers(model) if layer.has_backward for it in tree.layers(layer)}
    found: dict[LinearMap, Layer] = {}
    layer: Any
    for layer, path in tree.walk(model):
        if type(layer) in (Dense, Conv, ConvTranspose) and id(layer) not in hidden:
            bias = tree.join(path, "bias") if layer.use_bias else None
            axis = 1 if type(layer) is Dense else layer._axes[1].index("O")
            found[LinearMap(tree.join(path, "kernel"), bias, axis)] = layer
    return found


@dataclasses.dataclass(frozen=True)
class ModelProbe:
    """An `optimizers.curvature.Probe`. Of the weights, only those at the paths `trainable` get gradients."""

    objective: Objective
    batch: Batch
    n_microbatches: int
    weights: Named
    trainable: Sequence[str]
    state: Named
    clock: tuple[jax.Array, jax.Array]  # The run's key, and the steps taken.
    options: dict[str, Any]

    @property
    def key(self) -> jax.Array:
        return random.derive(random.derive(*self.clock), 2**31)

    def run(self, maps: Sequence[LinearMap]) -> Pass:
        model = self.objective.layer.sublayers[0]
        layers = {it.kernel: layer for it, layer in linear_maps(model).items()}

        def outputs_of(sums: dict[str, Moments], moving: Named) -> list[jax.Array]:
            copies, seen = tree.copies_of(self.objective.layer), dict[str, list[jax.Array]]()
            for it in maps:
                watched = copies[id(layers[it.kernel])]
                watched.forward = functools.partial(_watching, watched, it, sums[it.kernel])
            self._loss(copies, moving, lambda floats: seen.setdefault("outputs", floats))
            return seen["outputs"]

        def zeros(it: LinearMap) -> Moments:
            inputs, grads = (jnp.zeros((n, n)) for n in it.as_matrix(self.weights).shape)
            return Moments(inputs, grads, jnp.zeros(()))

        own = model.named_weights()
        moving = {path: self.weights[path] for path in self.trainable if path in own}
        outputs, backward = jax.vjp(outputs_of, {it.kernel: zeros(it) for it in maps}, moving)
        if not outputs or not all(it.ndim for it in outputs):
            raise ConfigError(
                "Curvature is measured at a model's outputs, which must be arrays of real floats."
            )
        copies = tree.copies_of(self.objective.layer)
        return Pass(outputs, lambda given: self._loss(copies, {}, lambda _: given), backward)

    def _loss(self, copies: dict[int, Any], moving: Named, exchange: Any) -> jax.Array:
        """The loss of a copy of the objective, in which `exchange` replaces the model's float outputs."""

        def between(outputs: Tree) -> Tree:
            leaves, structure = jax.tree.flatten(outputs)
            are_floats = [jnp.issubdtype(it.dtype, jnp.floating) for it in leaves]
            pairs = list(zip(leaves, are_floats, strict=True))
            # The last axis holds one example's values, so a vector is a column.
            new = iter(exchange([it[:, None] if it.ndim == 1 else it for it, is_float in pairs if is_float]))
            return jax.tree.unflatten(
                structure, (next(new).reshape(it.shape) if is_float else it for it, is_float in pairs)
            )

        objective, (model, loss) = copy.copy(self.objective), copies[id(self.objective.layer)].sublayers
        objective.layer = Serial(model, PureLayer(between, model.n_out, model.n_out), loss)
        rates = {id(copies[key]): it for key, it in self.options["extra_state"].items()}
        with ops.plain_formulas():
            options = self.options | {"extra_state": rates, "step": self.clock[1] + 1}
            part = jax.tree.map(lambda x: x[:: self.n_microbatches] if x.ndim else x, self.batch)
            results = objective(
                part, self.weights | moving, self.state, random.derive(*self.clock), **options
            )
        # One microbatch stands for them all, which matters to a loss that is a sum.
        scale = count_rows(self.batch) / count_rows(part) if self.n_microbatches > 1 else 1
        (counted,) = results[0]
        return counted.finish(jax.tree.map(lambda it: scale * it, counted.totals))


def _watching(layer: Any, linear_map: LinearMap, sums: Moments, x: jax.Array) -> jax.Array:
    """The layer's output, wired so that the gradient of `sums` is the moments, summed over all its uses."""
    y = type(layer).forward(layer, x)
    if type(layer) is Dense:
        return _with_moments(y, _as_rows(x, -1, linear_map), sums, -1)
    # A convolution with the identity for its kernel lays each window out as a row.
    window = jnp.moveaxis(layer.kernel, linear_map.output_axis, -1).shape[:-1]
    identity = jnp.moveaxis(jnp.eye(math.prod(window)).reshape(*window, -1), -1, linear_map.output_axis)
    images = with_one_batch_axis(jax.lax.stop_gradient(x), len(window) - 1)[0]
    axis = layer._axes[2].index("C") - len(layer._axes[2])
    return _with_moments(
        y, _as_rows(layer._convolve(images.astype(float), identity), axis, linear_map), sums, axis
    )


def _as_rows(x: jax.Array, axis: int, linear_map: LinearMap | None = None) -> jax.Array:
    rows = ops.upcast(jnp.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]))
    return jnp.pad(rows, [(0, 0), (0, 1)], constant_values=1) if linear_map and linear_map.bias else rows


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _with_moments(y: jax.Array, rows: jax.Array, sums: Moments, axis: int) -> jax.Array:
    return y


def _moments_as_gradient(axis: int, rows: jax.Array, grad: jax.Array) -> tuple[jax.Array, None, Moments]:
    grads = _as_rows(grad, axis)
    return grad, None, Moments(rows.T @ rows, grads.T @ grads, jnp.asarray(len(rows), float))


_with_moments.defvjp(lambda y, rows, sums, axis: (y, rows), _moments_as_gradient)
