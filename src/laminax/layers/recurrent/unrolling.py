"""Running a gated cell along a sequence, with as little as possible inside the loop.

Each gate of such a cell starts from `x @ input_kernel + bias + operand @ recurrent_kernel`. The first two
terms are computed for all positions at once. So is the recurrent kernel's gradient: the sum's cotangent
is also that of its first terms, which the backward loop gives anyway, so one product with the operands
after the loop replaces a small one, and an addition the size of the kernel, at every position.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from laminax.layers import precision
from laminax.layers.base import policy

Arrays = tuple[jax.Array, ...]
# (projections, state, recurrent kernels) -> (new state, whose last part is the output; each kernel's operand)
Step = Callable[[Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]


class Marks(NamedTuple):
    """Booleans `[length, batch, 1]`, or None for nowhere."""

    starts: jax.Array | None  # The state is zeroed before this position.
    padding: jax.Array | None  # This position leaves the state as it was.


def unroll(
    step: Step, projections: Arrays, state: Arrays, kernels: Arrays, marks: Marks
) -> tuple[Any, Arrays]:
    """The outputs and the last state. Sequences are `[length, batch, width]`."""
    return _unroll(step, policy.current().precision, projections, state, kernels, marks)


def _loop(step: Step, projections: Arrays, state: Arrays, kernels: Arrays, marks: Marks) -> Any:
    def advance(state: Arrays, position: tuple[Arrays, Marks]) -> Any:
        projections, (starts, padding) = position
        if starts is not None:
            state = tuple(jnp.where(starts, 0, part) for part in state)
        new_state, operands = step(projections, state, kernels)
        output = new_state[-1]
        if padding is not None:
            new_state = tuple(jnp.where(padding, *parts) for parts in zip(state, new_state, strict=True))
        return new_state, (output, operands)

    state, (outputs, operands) = jax.lax.scan(advance, state, (projections, marks))
    return (outputs, state), operands


# The precision is an argument because JAX may trace a gradient's rules after the call's policy has ended.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _unroll(step: Step, chosen_precision: str, *arguments: Any) -> Any:
    with policy.using(precision=chosen_precision):
        return _loop(step, *arguments)[0]


def _forward(
    step: Step, chosen_precision: str, projections: Arrays, state: Arrays, kernels: Arrays, marks: Marks
) -> Any:
    loop = functools.partial(_loop, step, kernels=kernels, marks=marks)
    with policy.using(precision=chosen_precision):
        result, pull_back, operands = jax.vjp(loop, projections, state, has_aux=True)
    return result, (pull_back, operands)


def _backward(step: Step, chosen_precision: str, saved: Any, grad: Any) -> Any:
    pull_back, operands = saved
    projection_grads, state_grads = pull_back(grad)
    with policy.using(precision=chosen_precision):
        kernel_grads = tuple(
            precision.contract("ri,ro->io", *(jax.lax.collapse(it, 0, 2) for it in pair))
            for pair in zip(operands, projection_grads, strict=True)
        )
    return projection_grads, state_grads, kernel_grads, None


_unroll.defvjp(_forward, _backward)
