"""Kronecker-factored approximate curvature (Martens and Grosse 2015; Grosse and Martens 2016)."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from laminax import trees
from laminax.arguments import require_counts, require_numbers
from laminax.config import configurable
from laminax.errors import ConfigError
from laminax.optimizers.base import (
    Array,
    ByPath,
    Optimizer,
    Params,
    Slots,
    Step,
    average,
    decayed,
)
from laminax.optimizers.curvature import LinearMap, Probe

ESTIMATORS = ("sampled", "empirical", "exact")


@configurable
class KFAC(Optimizer):
    """Natural gradient descent with momentum: each step follows `(F + damping * I)⁻¹ gradient`.

    For a `Dense` or a `Conv`, the curvature `F` is the Kronecker product of the second moments of its inputs
    and of its outputs' gradients. For any other weight it is diagonal. It needs to see the model, so it
    works in a `Loop` or an agent, and not on bare arrays.

    Args:
        damping: Added to each eigenvalue of the curvature. A larger one makes it more like SGD.
        estimator: "sampled" draws targets from the model, at the cost of one more forward and backward pass.
            "exact" takes their expectation, by one backward pass for each class or output. Both give the
            Gauss-Newton matrix of a cross-entropy or of a loss on each output by itself. "empirical" uses
            the loss's own gradients, which suits any loss but is a poorer guide. The others fall back on it
            where the loss has no curvature, such as one that only picks a log-probability.
        curvature_decay: The decay of the moving averages of the moments.
        curvature_period, inverse_period: The moments are measured, and inverted, every this many steps.
            Early on, while they change quickly, both happen more often.
        norm_constraint: Limits the squared length, as `F` measures it, of what each gradient adds to the
            step. Momentum can add up `1 / (1 - momentum)` of those.
        max_factor_size: A layer with more inputs or outputs than this gets the diagonal.
    """

    def __init__(
        self,
        learning_rate: float = 0.01,
        damping: float = 1e-3,
        *,
        momentum: float = 0.9,
        estimator: str = "sampled",
        curvature_decay: float = 0.95,
        curvature_period: int = 1,
        inverse_period: int = 10,
        norm_constraint: float | None = None,
        max_factor_size: int = 4096,
        weight_decay: float = 0.0,
        clip_grad_norm: float | None = None,
        **rules: Any,
    ) -> None:
        if estimator not in ESTIMATORS:
            raise ConfigError(f'KFAC.estimator is one of {", ".join(ESTIMATORS)}; got "{estimator}".')
        limits: dict[str, Any] = {"damping": damping} | (
            {} if norm_constraint is None else {"norm_constraint": norm_constraint}
        )
        decays: dict[str, Any] = {"momentum": momentum, "curvature_decay": curvature_decay}
        require_numbers(self, above=0, **limits)
        require_numbers(self, least=0, below=1, **decays)
        require_numbers(self, least=0, weight_decay=weight_decay)
        require_counts(self, curvature_period=curvature_period, inverse_period=inverse_period)
        require_counts(self, max_factor_size=max_factor_size)
        if unknown := rules.keys() - {"frozen", "no_decay", "lr_multipliers"}:
            raise ConfigError(f"KFAC takes no {', '.join(sorted(unknown))}.")
        super().__init__(
            learning_rate, clip_grad_norm, weight_decay=weight_decay, **limits, **decays, **rules
        )
        self._estimator, self._curvature_period, self._inverse_period = (
            estimator,
            curvature_period,
            inverse_period,
        )
        self._max_factor_size = max_factor_size
        self._maps: Sequence[LinearMap] | None = None

    def for_model(self, linear_maps: Sequence[LinearMap]) -> Self:
        view = copy.copy(self)
        view._maps = linear_maps
        return view

    def _blocks(self, moving: Mapping[str, Any]) -> list[LinearMap]:
        if self._maps is None:
            raise ConfigError("KFAC measures a model's curvature, so give it to a TrainTask or an agent.")
        maps = [
            it if it.bias in moving else it._replace(bias=None) for it in self._maps if it.kernel in moving
        ]
        return [
            it
            for it in maps
            if max(jax.eval_shape(it.as_matrix, {path: moving[path] for path in it.paths}).shape)
            <= self._max_factor_size
        ]

    def _init_all(self, weights: ByPath) -> ByPath:
        slots: ByPath = {path: {"velocity": 0 * it, "diagonal": 0 * it} for path, it in weights.items()}
        for block in self._blocks(weights):
            for path in block.paths:
                del slots[path]["diagonal"]
            slots[block.kernel]["factors"] = [
                {"moment": jnp.zeros((size, size)), "basis": jnp.eye(size), "eigenvalues": jnp.zeros(size)}
                for size in block.as_matrix(weights).shape
            ]
        return slots

    def observe(self, step: Step, slots: Slots, opt_params: Params, probe: Probe) -> Slots:
        blocks = self._blocks({path: it["velocity"] for path, it in slots.items() if it})

        def measured(slots: Slots) -> Slots:
            moments, squares = self._measure(probe, blocks)
            # Early on this is a plain mean, so the zeros that it starts from never count.
            decay = jnp.minimum(opt_params["curvature_decay"], step / (step + self._curvature_period))
            for path, slot in slots.items():
                for factor, moment in (
                    zip(slot["factors"], moments[path], strict=True) if path in moments else ()
                ):
                    factor["moment"] = average(factor["moment"], moment, decay)
                    # Along an old basis, old eigenvalues would miss any direction that has grown since.
                    along = jnp.sum(factor["basis"] * (factor["moment"] @ factor["basis"]), axis=0)
                    factor["eigenvalues"] = jnp.maximum(along, 0)
                if "diagonal" in slot:  # A weight of the loss itself has no curvature through the outputs.
                    slot["diagonal"] = average(slot["diagonal"], squares.get(path, 1.0), decay)
            return slots

        def inverted(slots: Slots) -> Slots:
            for factor in (it for block in blocks for it in slots[block.kernel]["factors"]):
                eigenvalues, factor["basis"] = jnp.linalg.eigh(factor["moment"])
                factor["eigenvalues"] = jnp.maximum(eigenvalues, 0)
            return slots

        for update, period in ((measured, self._curvature_period), (inverted, self._inverse_period)):
            is_due = (step % period == 0) | ((step < period) & (step & (step - 1) == 0))
            slots = jax.lax.cond(is_due, update, lambda unchanged: unchanged, slots)
        return slots

    def _measure(self, probe: Probe, blocks: Sequence[LinearMap]) -> tuple[ByPath, ByPath]:
        """Each block's two moments, and the diagonal of the curvature for every weight."""
        outputs, loss_of, backward = probe.run(blocks)
        keys = jax.random.split(probe.key, (len(outputs), 2))
        grads, total = jax.grad(loss_of)(outputs), None
        for index, (output, (sign_key, key)) in enumerate(zip(outputs, keys, strict=True)):
            # With random signs, the products of different rows' gradients average to zero.
            signs = jax.random.rademacher(sign_key, (*output.shape[:-1], 1), output.dtype)

            def with_output(new: Array, rest: Sequence[Array], index: int = index) -> list[Array]:
                return [*rest[:index], new, *rest[index + 1 :]]

            def measure(root: Array, signs: Array = signs, with_output: Any = with_output) -> Any:
                sums, of_weights = backward(with_output(signs * root, [0 * it for it in outputs]))
                return sums, {
                    path: jnp.abs(it.astype(jnp.result_type(it, 1.0))) ** 2 for path, it in of_weights.items()
                }

            empirical = grads[index] * signs.size**0.5
            if self._estimator == "empirical":
                found = measure(empirical)
            else:
                hessian = _Hessian(lambda it, put=with_output: loss_of(put(it, outputs)), output, empirical)
                found = (
                    measure(hessian.sample(key)) if self._estimator == "sampled" else hessian.summed(measure)
                )
            total = found if total is None else jax.tree.map(jnp.add, total, found)
        sums, squares = total  # type: ignore[misc]
        return {path: (it.inputs / jnp.maximum(it.n_rows, 1), it.grads) for path, it in sums.items()}, squares

    def _update_all(
        self, step: Step, grads: ByPath, weights: ByPath, slots: ByPath, params: Params
    ) -> ByPath:
        damping = params["damping"]
        natural = {
            path: it / (slots[path]["diagonal"] + damping)
            for path, it in grads.items()
            if "diagonal" in slots[path]
        }
        for block in self._blocks(weights):
            left, right = slots[block.kernel]["factors"]
            rotated = left["basis"].T @ block.as_matrix(grads) @ right["basis"]
            scaled = rotated / (jnp.outer(left["eigenvalues"], right["eigenvalues"]) + damping)
            natural |= block.from_matrix(left["basis"] @ scaled @ right["basis"].T, like=grads)
        if (limit := params.get("norm_constraint")) is not None:
            squared_length = params["learning_rate"] ** 2 * trees.inner_product(natural, grads)
            scale = jnp.sqrt(limit / jnp.maximum(squared_length, limit))
            natural = {path: scale * it for path, it in natural.items()}
        return super()._update_all(step, natural, weights, slots, params)

    def update(
        self, step: Step, grads: Array, weights: Array, slots: Slots, opt_params: Params
    ) -> tuple[Array, Slots]:
        velocity = opt_params["momentum"] * slots["velocity"] + grads
        return decayed(weights, opt_params) - opt_params["learning_rate"] * velocity, slots | {
            "velocity": velocity
        }


class _Hessian:
    """A loss's Hessian in each row of outputs, as `diag(d) + w (diag(p) - p pᵀ)` for `p = softmax(row)`.

    A loss on each output by itself has only the first term, and a cross-entropy only the second. Two
    products with the Hessian determine both: the second term sends a row of ones to zero, and it alone has
    entries off the diagonal. If the loss has neither, the outer products of `fallback` stand in for it.
    """

    def __init__(self, loss_of: Any, outputs: Array, fallback: Array) -> None:
        def times(at: Array, direction: Array) -> Array:
            return jax.jvp(jax.grad(loss_of), (at,), (direction,))[1]

        self._outputs, self._width = outputs, outputs.shape[-1]
        self._root_d = jnp.sqrt(jnp.maximum(times(outputs, jnp.ones_like(outputs)), 0))
        # At zero, each entry off the diagonal is -w / width². XLA would be slow to fold that as a constant.
        zeros = jax.lax.optimization_barrier(jnp.zeros_like(outputs))
        off_diagonal = times(zeros, zeros.at[..., 0].set(1))[..., 1:2].sum(axis=-1, keepdims=True)
        self._root_w = self._width * jnp.sqrt(jnp.where(off_diagonal < 0, -off_diagonal, 0))
        self._p = jax.nn.softmax(outputs)
        self._fallback = jnp.where(self._root_d.any() | self._root_w.any(), 0, fallback)

    def sample(self, key: Array) -> Array:
        """Rows whose expected outer product is the Hessian."""
        noise_key, class_key = jax.random.split(key)
        drawn = jax.nn.one_hot(jax.random.categorical(class_key, self._outputs), self._width)
        noise = jax.random.rademacher(noise_key, self._outputs.shape, self._outputs.dtype)
        return self._root_d * noise + self._root_w * (drawn - self._p) + self._fallback

    def summed(self, function: Any) -> Any:
        """The sum of `function` over the columns of a square root of the Hessian."""

        def at(column: Array) -> Any:
            unit = jax.nn.one_hot(column, self._width)
            of_softmax = self._root_w * jnp.sqrt(self._p[..., column, None]) * (unit - self._p)
            return function(self._root_d * unit + of_softmax + (column == 0) * self._fallback)

        add = functools.partial(jax.tree.map, jnp.add)
        return jax.lax.fori_loop(
            1, self._width, lambda column, total: add(total, at(column)), at(jnp.int32(0))
        )
