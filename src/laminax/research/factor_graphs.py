"""Sparse nonlinear least squares on manifolds, with gradients through the solution.

JAX computes each kind of factor's Jacobians in one batch, and SciPy solves the sparse normal equations.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jax.typing import ArrayLike

from laminax import ops
from laminax.arguments import require_counts, require_numbers
from laminax.errors import ConfigError, DataError, TrainingError
from laminax.layers import Layer
from laminax.layers.base import frames
from laminax.research.manifolds import Manifold

METHODS = ("levenberg_marquardt", "gauss_newton")
Values: TypeAlias = dict[str, jax.Array]  # For each group of variables, `[n_variables, manifold.size]`.
_FIRST_DAMPING = 1e-7  # As a share of each diagonal entry, so that no variable's unit matters.


@dataclasses.dataclass(frozen=True)
class Factors:
    """Any number of factors of one kind. Each adds half the squared length of its residual to the cost.

    Attributes:
        residual: A function or a layer. It takes each of `variables` and then each of `data`, all with a row
            for each factor, and gives `[n_factors, n_residuals]`. No row may depend on another.
        variables: For each variable that a factor reads, its group's name and every factor's index into it.
        data: Arrays such as measurements.
    """

    residual: Callable[..., jax.Array] | Layer
    variables: Sequence[tuple[str, ArrayLike]]
    data: Sequence[ArrayLike] = ()


class Solution(NamedTuple):
    values: Values
    cost: jax.Array
    n_iterations: jax.Array
    has_converged: jax.Array


def solve(
    factors: Sequence[Factors],
    initial: Mapping[str, ArrayLike],
    manifolds: Mapping[str, Manifold],
    *,
    fixed: Mapping[str, ArrayLike] | None = None,
    method: str = "levenberg_marquardt",
    max_iterations: int = 100,
    tolerance: float = 1e-6,
) -> Solution:
    """Minimises the cost, starting from `initial`. `fixed` gives the indices of variables that must not move.

    >>> from laminax.research import Vectors
    >>> steps = Factors(lambda a, b: b - a - 2, [("x", [0, 1]), ("x", [1, 2])])
    >>> found = solve([steps], {"x": np.zeros((3, 1))}, {"x": Vectors(1)}, fixed={"x": [0]})
    >>> found.values["x"].round(4).tolist()
    [[0.0], [2.0], [4.0]]

    It stops when the cost's relative change is below `tolerance`. Under `jax.jit` it compiles once for all
    graphs of one size, and gives NaN instead of raising an error. It can run inside a layer's `forward`.
    Gradients reach the factors' data and weights, and the fixed variables, by the implicit function theorem.
    They cost one more linear solve, and are exact once the search has converged.
    """
    if method not in METHODS:
        raise ConfigError(f'method must be one of {", ".join(METHODS)}; got "{method}".')
    require_counts("solve", max_iterations=max_iterations, least=0)
    require_numbers("solve", least=0, tolerance=tolerance)
    start = {name: jnp.asarray(it, float) for name, it in initial.items()}
    graph = _Graph(factors, start, manifolds, fixed or {})
    damping = _FIRST_DAMPING if method == "levenberg_marquardt" else 0.0
    # The search is not differentiated, so stop the gradient of everything that it closes over.
    search, closed_over = jax.closure_convert(
        lambda values: _search(graph, values, damping, max_iterations, tolerance), start
    )
    found = search(*jax.lax.stop_gradient((start, *closed_over)))
    if not frames.has_tracers(found) and not np.isfinite(found.cost):
        raise TrainingError(
            "The cost or its gradient is not finite. Check the data for NaN, and start where the residuals "
            "have derivatives, which a distance of zero does not. For gauss_newton, the factors must also "
            "determine every variable that is not fixed; levenberg_marquardt does not need that."
        )
    values = {name: jnp.where(graph.is_fixed[name], it, found.values[name]) for name, it in start.items()}
    if frames.has_tracers((start, closed_over)):
        values = graph.retracted(values, _implicit_step(graph.system(values, exact=True)))
    return found._replace(values=values, cost=graph.cost(values))


class _System(NamedTuple):
    """A gradient, and a Hessian stored as a dense block for each factor, with the blocks' indices."""

    gradient: jax.Array
    blocks: list[jax.Array]
    places: list[jax.Array]
    is_free: jax.Array

    def solved(self, right_side: jax.Array, damping: Any) -> jax.Array:
        like = jax.ShapeDtypeStruct(right_side.shape, right_side.dtype)
        arguments = self.blocks, self.places, self.is_free, right_side, damping
        return jax.pure_callback(_solve_sparse, like, *arguments, vmap_method="sequential")


def _solve_sparse(*arguments: Any) -> np.ndarray:
    blocks, places, is_free, right_side, damping = jax.tree.map(np.asarray, arguments)
    entries = np.concatenate([it.ravel() for it in blocks], dtype=np.float64)
    rows = np.concatenate([it.repeat(it.shape[1], axis=1).ravel() for it in places])
    columns = np.concatenate([np.tile(it, it.shape[1]).ravel() for it in places])
    matrix = scipy.sparse.csc_array((entries, (rows, columns)), shape=2 * is_free.shape)[is_free][:, is_free]
    scales = np.abs(matrix.diagonal())
    matrix += scipy.sparse.diags_array(float(damping) * np.where(scales > 0, scales, 1), format="csc")
    step = np.zeros_like(right_side)
    try:  # The matrix is symmetric and needs no pivoting, which would spoil the sparse ordering.
        factors = scipy.sparse.linalg.splu(
            matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
        )
        step[is_free] = factors.solve(right_side[is_free].astype(np.float64))
    except RuntimeError:  # It is singular, and compiled code cannot raise.
        step[is_free] = np.nan
    return step


class _Graph:
    """The factors, and the layout of all the variables' tangent vectors in one long vector."""

    def __init__(
        self,
        factors: Sequence[Factors],
        values: Values,
        manifolds: Mapping[str, Manifold],
        fixed: Mapping[str, ArrayLike],
    ) -> None:
        _check(factors, values, manifolds, fixed)
        self._manifolds, self._places, self.is_fixed, self._size = manifolds, {}, {}, 0
        for name, rows in values.items():
            places = np.arange(len(rows) * manifolds[name].n_dimensions, dtype=np.int32)
            self._places[name] = jnp.asarray(self._size + places.reshape(-1, manifolds[name].n_dimensions))
            self.is_fixed[name] = (
                jnp.zeros((len(rows), 1), bool).at[jnp.asarray(fixed.get(name, ()), int)].set(True)
            )
            self._size += places.size
        self._variables = [[(name, jnp.asarray(at, int)) for name, at in it.variables] for it in factors]
        self._residuals = [
            _as_function(kind, self._read(values, index)) for index, kind in enumerate(factors)
        ]

    def _read(self, values: Values, kind: int) -> list[jax.Array]:
        return [
            values[name].at[indices].get(mode="fill", wrap_negative_indices=False)
            for name, indices in self._variables[kind]
        ]

    def cost(self, values: Values) -> jax.Array:
        return sum(_cost(it(*self._read(values, kind))) for kind, it in enumerate(self._residuals))  # type: ignore[return-value]

    def retracted(self, values: Values, step: jax.Array) -> Values:
        return {
            name: self._manifolds[name].retract(it, step[self._places[name]]) for name, it in values.items()
        }

    def system(self, values: Values, exact: bool = False) -> _System:
        """The cost's gradient and Hessian. Unless `exact`, the Hessian is the Gauss-Newton `JᵀJ`."""
        gradient, blocks, all_places = jnp.zeros(self._size), [], []
        for kind, variables in enumerate(self._variables):
            places = jnp.concatenate([self._places[name][at] for name, at in variables], axis=1)
            residuals = functools.partial(self._moved_residuals, values, kind)
            if exact:
                gradients, block = _by_rows(jax.grad(lambda it, of=residuals: _cost(of(it))), places.shape)
            else:
                errors, jacobians = _by_rows(residuals, places.shape)
                gradients = (jacobians * errors[..., None]).sum(axis=1)
                block = (jacobians[..., None] * jacobians[..., None, :]).sum(axis=1)
            gradient = gradient.at[places].add(gradients)
            blocks.append(block)
            all_places.append(places)
        is_free = [
            jnp.broadcast_to(~self.is_fixed[name], it.shape).ravel() for name, it in self._places.items()
        ]
        return _System(gradient, blocks, all_places, jnp.concatenate(is_free))

    def _moved_residuals(self, values: Values, kind: int, tangents: jax.Array) -> jax.Array:
        manifolds = [self._manifolds[name] for name, _ in self._variables[kind]]
        parts = jnp.split(
            tangents, list(itertools.accumulate(it.n_dimensions for it in manifolds[:-1])), axis=1
        )
        moved = zip(manifolds, self._read(values, kind), parts, strict=True)
        return self._residuals[kind](*(manifold.retract(*rest) for manifold, *rest in moved))


def _cost(residuals: jax.Array) -> jax.Array:
    return 0.5 * jnp.sum(residuals**2)


def _by_rows(
    function: Callable[[jax.Array], jax.Array], shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """The value at zero, and each row's Jacobian. Rows are independent, so they can share one tangent."""
    jacobians, value = jax.jacfwd(lambda it: 2 * (function(jnp.broadcast_to(it, shape)),), has_aux=True)(
        jnp.zeros(shape[1])
    )
    return value, jacobians


def _as_function(factors: Factors, example: list[jax.Array]) -> Callable[..., jax.Array]:
    """From the variables to the residuals, as a pure function."""
    residual, data, n_factors = factors.residual, list(map(jnp.asarray, factors.data)), len(example[0])
    if isinstance(layer := residual, Layer):
        layer(_as_stack([*example, *data]))  # Inside `init`, this gives it its weights.
        own = layer.weights, layer.state, jnp.zeros(2, np.uint32)

        def residual(*inputs: jax.Array) -> jax.Array:
            return layer.pure_fn(_as_stack(inputs), *own, mode="eval")[0]

    def checked(*variables: jax.Array) -> jax.Array:
        with ops.plain_formulas():
            errors = residual(*variables, *data)
        if jnp.ndim(errors) != 2 or len(errors) != n_factors:
            raise ConfigError(
                f"A residual must have the shape [{n_factors}, n], got {list(jnp.shape(errors))}."
            )
        return errors

    return checked


def _as_stack(inputs: Sequence[jax.Array]) -> Any:
    return inputs[0] if len(inputs) == 1 else tuple(inputs)


def _search(graph: _Graph, values: Values, damping: float, max_iterations: int, tolerance: float) -> Solution:
    """With damping, a step that raises the cost is refused, and a shorter one is tried."""

    def advance(carry: tuple[Solution, jax.Array]) -> tuple[Solution, jax.Array]:
        now, damping = carry
        system = graph.system(now.values)
        values = graph.retracted(now.values, system.solved(-system.gradient, damping))
        cost = graph.cost(values)
        is_hopeless = jnp.any(system.is_free & ~jnp.isfinite(system.gradient))  # Its NaN ends the search.
        is_taken = (cost <= now.cost) | (damping == 0) | is_hopeless
        has_converged = jnp.abs(now.cost - cost) <= tolerance * now.cost + 1e-12
        kept = jax.tree.map(functools.partial(jnp.where, is_taken), (values, cost), (now.values, now.cost))
        damping = jnp.where(is_taken, jnp.clip(damping / 10, jnp.sign(damping) * 1e-12), damping * 10)
        return Solution(kept[0], kept[1], now.n_iterations + 1, has_converged), damping

    def should_continue(carry: tuple[Solution, jax.Array]) -> jax.Array:
        now = carry[0]
        return ~now.has_converged & (now.n_iterations < max_iterations) & jnp.isfinite(now.cost)

    first = Solution(values, graph.cost(values), jnp.int32(0), jnp.bool_(False))
    return jax.lax.while_loop(should_continue, advance, (first, jnp.asarray(damping, float)))[0]


@jax.custom_vjp
def _implicit_step(system: _System) -> jax.Array:
    """Zero, with the derivative of Newton's step. At a minimum, that is the derivative of the minimum."""
    return jnp.zeros_like(system.gradient)


def _implicit_backward(system: _System, grad: jax.Array) -> tuple[_System]:
    # A little damping gives an unused variable a gradient of zero instead of NaN.
    nothing: Any = jax.tree.map(lambda _: None, system)
    return (nothing._replace(gradient=-system.solved(grad, 1e-12)),)


_implicit_step.defvjp(lambda system: (jnp.zeros_like(system.gradient), system), _implicit_backward)


def _check(
    factors: Sequence[Factors], values: Values, manifolds: Mapping[str, Manifold], fixed: Mapping[str, Any]
) -> None:
    if not factors or not all(kind.variables for kind in factors):
        raise ConfigError("A factor graph needs some factors, and each must read a variable.")
    for name, rows in values.items():
        if not isinstance(manifolds.get(name), Manifold):
            raise ConfigError(f'The variables "{name}" need a manifold, such as SE2() or Vectors(3).')
        if rows.shape[1:] != (size := manifolds[name].size,):
            raise DataError(f'The variables "{name}" need the shape [n, {size}], got {list(rows.shape)}.')
        if not frames.has_tracers(are_points := manifolds[name].contains(rows)) and not are_points.all():
            raise DataError(
                f'Row {are_points.argmin()} of "{name}" is not a point of {manifolds[name]}. '
                "A quaternion must have length 1."
            )
    for name, indices in [*fixed.items(), *(it for kind in factors for it in kind.variables)]:
        if name not in values:
            raise ConfigError(f'There are no variables "{name}". The groups are: {", ".join(values)}.')
        at = np.zeros(0) if frames.has_tracers(indices) else np.asarray(indices)
        if at.size and (at.dtype.kind not in "iu" or at.min() < 0 or at.max() >= len(values[name])):
            raise DataError(
                f'Indices of "{name}" must be whole numbers from 0 to {len(values[name]) - 1}, but these run '
                f"from {at.min()} to {at.max()}."
            )
    for kind in factors:
        shapes = [jnp.asarray(at).shape for _, at in kind.variables]
        shapes += [jnp.asarray(it).shape[:1] for it in kind.data]
        if len(set(shapes)) > 1 or len(shapes[0]) != 1:
            raise DataError(f"The indices and data of one kind of factor need equal lengths, got {shapes}.")
