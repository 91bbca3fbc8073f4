"""Certified bounds on a model's outputs, for all inputs in a box."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from laminax.arguments import require_counts, require_numbers
from laminax.errors import ConfigError, DataError
from laminax.layers import Activation, Layer, current_step
from laminax.layers.base import frames
from laminax.layers.metrics.totals import shaped_like
from laminax.research.affine_graphs import Node, affine_graph

METHODS = ("interval", "crown", "optimized")
Box: TypeAlias = tuple[jax.Array, jax.Array]  # Lower and upper bounds.
Slopes: TypeAlias = Mapping[int, jax.Array]  # For each activation, of the line below and the line above.

_N_CELLS = 32
_BOUNDS_AT_ONCE = 128


def output_bounds(
    model: Layer, lower: ArrayLike, upper: ArrayLike, method: str = "crown", *, n_steps: int = 50
) -> Box:
    """Bounds `(lower, upper)` on the model's output, which hold for every input between the given bounds.

    >>> from laminax import layers as tl
    >>> model = tl.Residual(tl.Relu(), tl.Negate())  # x - relu(x), which lies from -1 to 0
    >>> for method in ("interval", "crown"):
    ...     print([it.item() for it in output_bounds(model, [[-1.0]], [[3.0]], method)])
    [-4.0, 3.0]
    [-1.0, 0.0]

    The first axis is the batch, and the model runs in `eval` mode. The bounds hold up to float32's rounding,
    and can be compiled and differentiated. Each method is slower than the one before, and at least as tight:

        "interval"    passes a box through each layer (Gowal et al. 2018), at twice the model's cost
        "crown"       passes a linear bound back from each value to the input (Zhang et al. 2018)
        "optimized"   then takes `n_steps` to tune the slopes of each output's bound (Xu et al. 2021)
    """
    if method not in METHODS:
        raise ConfigError(f'method must be one of {", ".join(METHODS)}; got "{method}".')
    require_counts("output_bounds", n_steps=n_steps)
    box = _checked(lower, upper)
    if method == "interval":
        return _boxes(affine_graph(model, box[0]), box, tighten=False)[-1]
    nodes = affine_graph(model, box[0][:1])

    def of_row(row: Box) -> Box:
        boxes = _boxes(nodes, (row[0][None], row[1][None]), tighten=True)
        low, high = _tightened(nodes, boxes, n_steps) if method == "optimized" else boxes[-1]
        return low[0], high[0]

    mixes = len(box[0]) > 1 and _mixes_rows(affine_graph(model, box[0][:1].repeat(3, axis=0)))
    if not frames.has_tracers(mixes) and mixes:
        raise ConfigError(
            f'"{method}" bounds each row by itself, but {model.name} mixes them. Use "interval".'
        )
    low, high = jax.lax.map(of_row, box)
    return jnp.where(mixes, -jnp.inf, low), jnp.where(mixes, jnp.inf, high)  # Compiled code cannot raise.


def _mixes_rows(nodes: Sequence[Node]) -> Any:
    """Whether a change to the middle of three rows can reach another row's output."""
    radii = [jnp.zeros(nodes[0].shape).at[1].set(1)]
    for node in nodes[1:]:
        inputs = [radii[it] for it in node.inputs]
        radii.append(inputs[0] if node.activation else node.radius(*inputs))
    return radii[-1].shape[:1] != (3,) or jnp.any(radii[-1][::2] > 0)


def _checked(lower: ArrayLike, upper: ArrayLike) -> Box:
    low, high = jnp.asarray(lower, float), jnp.asarray(upper, float)
    if low.shape != high.shape or not low.ndim:
        raise DataError(f"The bounds need one shape, with a batch axis; got {low.shape} and {high.shape}.")
    if not frames.has_tracers((low, high)) and not np.all((low <= high) & jnp.isfinite(high - low)):
        raise DataError("The bounds must be finite, and each lower one must be at most its upper one.")
    return low, high


def _boxes(nodes: Sequence[Node], box: Box, tighten: bool) -> list[Box]:
    """Bounds on each node. With `tighten`, CROWN narrows those of the output and of activations' inputs."""
    boxes, wanted = [box], {len(nodes) - 1, *(node.inputs[0] for node in nodes if node.activation)}
    for place, node in enumerate(nodes[1:], 1):
        inputs = [boxes[it] for it in node.inputs]
        if node.activation:
            curve = _Curve.of(node.activation, inputs[0])
            boxes.append((curve.offset(0.0, side=-1), curve.offset(0.0, side=1)))
        else:
            centre = node.function(*((low + high) / 2 for low, high in inputs))
            radius = node.radius(*((high - low) / 2 for low, high in inputs))
            boxes.append((centre - radius, centre + radius))
        if tighten and place in wanted:
            boxes[-1] = _tightened(nodes[: place + 1], boxes)
    return boxes


class _Curve(NamedTuple):
    """An activation sampled over a box. Between two samples it is within `slack` of their chord."""

    function: Callable[[jax.Array], jax.Array]
    points: jax.Array  # [n_points, ...], starting with the box's two ends.
    values: jax.Array
    slack: Any

    @classmethod
    def of(cls, activation: Activation, box: Box) -> "_Curve":
        points, slack = [*box, *(jnp.clip(kink, *box) for kink in activation.kinks)], 0.0
        if activation.curvature:
            start, end = (jnp.clip(sign * activation.straight_beyond, *box) for sign in (-1, 1))
            points += list(jnp.linspace(start, end, _N_CELLS + 1))
            slack = activation.curvature * ((end - start) / _N_CELLS) ** 2 / 8  # type: ignore[assignment]
        return cls(activation.forward, jnp.stack(points), activation.forward(jnp.stack(points)), slack)

    def offset(self, slope: Any, side: int) -> jax.Array:
        """The intercept of the tightest line of this slope below (`side` -1) or above (1) the curve."""
        gaps = side * (self.values - slope * self.points)
        # The gradient of `max` looks for values that equal it, and is NaN if XLA rounds them another way.
        widest = jnp.take_along_axis(gaps, gaps.argmax(axis=0, keepdims=True), axis=0)[0]
        return side * (widest + self.slack)

    def derivative(self, x: jax.Array) -> jax.Array:
        return jax.jvp(self.function, (x,), (jnp.ones_like(x),))[1]

    def usual_slopes(self) -> jax.Array:
        """For each side, the slope of the chord or of the tangent at the middle, whichever is tighter."""
        middle, width = self.points[:2].mean(axis=0), self.points[1] - self.points[0]
        is_wide = width > 1e-3 * (1 + jnp.abs(middle))  # Otherwise the chord's slope is rounding noise.
        tangent = self.derivative(middle)
        chord = jnp.where(is_wide, (self.values[1] - self.values[0]) / jnp.where(is_wide, width, 1), tangent)

        def better(side: int) -> jax.Array:
            heights = [side * (slope * middle + self.offset(slope, side)) for slope in (chord, tangent)]
            return jnp.where(heights[0] < heights[1], chord, tangent)

        # A line's offset must be that of its very slope, which XLA would round anew for each use.
        return jax.lax.optimization_barrier(jnp.stack([better(-1), better(1)]))


def _tightened(nodes: Sequence[Node], boxes: Sequence[Box], n_steps: int = 0) -> Box:
    """The last node's box, narrowed by a linear bound on each of its values, and on their negatives."""
    curves = {
        place: _Curve.of(node.activation, boxes[node.inputs[0]])
        for place, node in enumerate(nodes)
        if node.activation
    }
    slopes, shape = {place: curve.usual_slopes() for place, curve in curves.items()}, nodes[-1].shape
    size = math.prod(shape)

    def least(index: jax.Array) -> jax.Array:
        weights = jnp.where(index < size, 1.0, -1.0) * jax.nn.one_hot(index % size, size).reshape(shape)
        bound = functools.partial(_lower_bound, nodes, boxes[0], curves, weights)
        return _maximized(bound, slopes, curves, n_steps) if n_steps else bound(slopes)

    bounds = jax.lax.map(least, jnp.arange(2 * size), batch_size=_BOUNDS_AT_ONCE)
    low, negated_high = bounds.reshape(2, *shape)
    low, high = jnp.maximum(low, boxes[-1][0]), jnp.minimum(0 - negated_high, boxes[-1][1])
    return jnp.minimum(low, high), jnp.maximum(low, high)  # Rounding can swap bounds that are equal.


def _lower_bound(
    nodes: Sequence[Node], box: Box, curves: Mapping[int, _Curve], weights: jax.Array, slopes: Slopes
) -> jax.Array:
    """A lower bound on `sum(weights * last node)`, by replacing each node with a linear relaxation."""
    pending, total = {len(nodes) - 1: weights}, jnp.zeros(())
    for place in range(len(nodes) - 1, 0, -1):
        if place not in pending:
            continue
        node, weights = nodes[place], pending.pop(place)
        if node.activation:
            (below, above), curve = slopes[place], curves[place]
            offset = jnp.where(weights > 0, curve.offset(below, side=-1), curve.offset(above, side=1))
            passed = (weights * jnp.where(weights > 0, below, above),)
        else:
            offset, transposed = jax.vjp(node.function, *(jnp.zeros(nodes[it].shape) for it in node.inputs))
            passed = transposed(weights)
        total += jnp.sum(weights * offset)
        for earlier, part in zip(node.inputs, passed, strict=True):
            pending[earlier] = pending.get(earlier, 0) + part
    return total + jnp.sum(pending[0] * jnp.where(pending[0] > 0, *box))


def _maximized(
    bound: Callable[[Slopes], jax.Array], slopes: Slopes, curves: Mapping[int, _Curve], n_steps: int
) -> jax.Array:
    """The best bound found by projected sign ascent on the slopes. Any slopes give a valid bound."""
    derivatives = {place: curve.derivative(curve.points) for place, curve in curves.items()}

    def ascend(slopes: Slopes, step_size: jax.Array) -> tuple[Slopes, jax.Array]:
        value, grads = jax.value_and_grad(bound)(slopes)
        return {
            place: jnp.clip(
                slopes[place] + step_size * jnp.sign(grads[place]), it.min(axis=0), it.max(axis=0)
            )
            for place, it in derivatives.items()
        }, value

    return jax.lax.scan(ascend, slopes, jnp.geomspace(0.3, 0.003, n_steps + 1))[1].max()


class WorstCaseLogits(Layer):
    """Inputs and labels to the worst logits within `epsilon` of each input, and the labels.

    A label's own logit is at its lower bound, and the others at their upper ones. So a cross-entropy on top
    trains on the bounds, and an accuracy is the certified accuracy. In `train` mode the radius grows from
    zero over `n_warmup_steps`. A value within `limits`, such as `(0, 1)` for pixels, stays within them.
    """

    _is_transparent = True  # So that the model's weights keep their paths.

    def __init__(
        self,
        model: Layer,
        epsilon: float,
        *,
        method: str = "interval",
        n_warmup_steps: int = 0,
        limits: tuple[float, float] = (-math.inf, math.inf),
        mode: str = "train",
    ) -> None:
        require_numbers(self, least=0, epsilon=epsilon, n_warmup_steps=n_warmup_steps)
        if not limits[0] < limits[1]:
            raise ConfigError(f"WorstCaseLogits needs limits as (lowest, highest), got {limits}.")
        super().__init__(n_in=2, n_out=2)
        self.model, self._epsilon, self._method, self._limits = model, epsilon, method, limits
        self._n_warmup_steps, self._mode = n_warmup_steps, mode

    def forward(self, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        x, labels = inputs
        if frames.init_trace.get():  # The model gets its weights by being called.
            return self.model(x), labels
        if self.mode == "train" and self.model.named_state():
            self.model(x)  # So that a `BatchNorm` follows the data.
        radius: Any = self._epsilon
        if self.mode == "train" and self._n_warmup_steps:
            radius *= jnp.minimum(current_step() / self._n_warmup_steps, 1)
        is_within = (self._limits[0] <= x) & (x <= self._limits[1])
        low, high = (jnp.where(is_within, jnp.clip(it, *self._limits), it) for it in (x - radius, x + radius))
        lower, upper = output_bounds(self.model, low, high, self._method)
        is_label = shaped_like(labels, lower[..., 0], "labels")[..., None] == jnp.arange(lower.shape[-1])
        return jnp.where(is_label, lower, upper), labels
