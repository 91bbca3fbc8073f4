"""A stack whose backward pass rebuilds each layer's inputs from its outputs."""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp

from laminax.config import configurable
from laminax.errors import ConfigError
from laminax.fastmath import random
from laminax.layers.base import error_context, frames, side_outputs, tree
from laminax.layers.base.calls import can_fuse
from laminax.layers.base.node import POSITIONWISE
from laminax.layers.combinators import Serial
from laminax.layers.combinators.stack import Stack, as_stack, from_stack, outputs_of
from laminax.layers.reversible import choices
from laminax.layers.reversible.steps import ReversibleLayer
from laminax.ops import policy
from laminax.trees import Tree


class _Visit(NamedTuple):
    """All that the backward pass keeps of one step."""

    state: Tree
    new_state: Tree
    key: jax.Array
    choices: choices.Choices


@configurable
class ReversibleSerial(Serial, ReversibleLayer):
    """A `Serial` of reversible layers, whose activation memory does not grow with its depth.

    >>> from laminax.layers import Fn, ReversibleHalfResidual, ReversibleSwap
    >>> half = ReversibleHalfResidual(Fn("Square", lambda x: x * x))
    >>> stack = ReversibleSerial(half, ReversibleSwap(), half)
    >>> float(jax.grad(lambda x: stack((1.0, x))[0])(2.0))  # Of x + (1 + x²)².
    41.0

    The cost is a second forward pass. With `keep_activations` the outputs are the same, dropout included, but
    the gradient is the ordinary one. That is faster and supports `jax.jvp`, but takes more memory.
    """

    traits = POSITIONWISE

    def __init__(self, *layers: Any, name: str | None = None, keep_activations: bool = False) -> None:
        super().__init__(layers, name=name)
        self._keep_activations = keep_activations
        self._steps()  # Refuses a layer that cannot be undone.

    def _steps(self) -> list[ReversibleLayer]:
        """The sublayers, with the steps of a plain nested stack in its place."""
        steps = []
        for layer in self._sublayers:
            if not isinstance(layer, ReversibleLayer):
                raise ConfigError(
                    f"ReversibleSerial needs layers that can be undone, and {layer.name} cannot. "
                    "Put it in a ReversibleHalfResidual, or subclass ReversibleLayer."
                )
            steps += cast(ReversibleSerial, layer)._steps() if can_fuse(layer, ReversibleSerial) else [layer]
        return steps

    def forward(self, inputs: Any) -> Any:
        layers = tree.layers(self)
        if frames.init_trace.get() or any(it.mode == "predict" for it in layers):
            return super().forward(inputs)
        run = jax.custom_vjp(self._run_steps, nondiff_argnums=(0,))
        run.defvjp(self._forward_pass, self._backward_pass)
        # The custom backward pass would ignore the gradient of a captured output.
        keeps = self._keep_activations or policy.current().is_plain
        keeps |= not policy.current().watched.isdisjoint(map(id, layers[1:]))
        stack = jax.tree.map(_out_of_half_precision, as_stack(inputs))
        # The policy is an argument because JAX may trace both passes after the call has returned.
        stack, self.state, found = (self._run_steps if keeps else run)(
            policy.current(), stack, self.weights, self.state, self.rng, frames.step.get()
        )
        if not keeps:
            side_outputs.refuse_losses(found, "Give it keep_activations=True.")
        side_outputs.emit(found)
        return from_stack(stack)

    def reverse(
        self, output: Any, weights: Tree = None, state: Tree = None, new_state: Tree = None, rng: Any = None
    ) -> Any:
        weights, state = self.weights if weights is None else weights, self.state if state is None else state
        stack, key = as_stack(output), self.rng if rng is None else rng
        after = _own_values(self, state if new_state is None else new_state, "state")
        with frames.opened(self, weights, state, key):
            for index, step in reversed(list(enumerate(self._steps()))):
                given = step.weights, step.state, _nested(step, "state", after), random.derive(key, index)
                inputs = step.reverse(from_stack(stack[: step.n_out]), *given)
                stack = as_stack(inputs) + stack[step.n_out :]
        return from_stack(stack)

    def _run_steps(self, *arguments: Any) -> Tree:
        return self._forward_pass(*arguments)[0]

    def _forward_pass(
        self, call_policy: policy.Policy, stack: Stack, weights: Tree, state: Tree, key: jax.Array, at: Any
    ) -> tuple[Tree, Tree]:
        visits = []
        with frames.reopened(call_policy, at, self, weights, state, key), side_outputs.collecting() as found:
            for index, step in enumerate(self._steps()):
                before, step_key = step.state, random.derive(key, index)
                with choices.recording() as chosen:
                    outputs = step(from_stack(stack[: step.n_in]), rng=step_key)
                stack = outputs_of(step, outputs) + stack[step.n_in :]
                visits.append(_Visit(before, step.state, step_key, chosen))
            return (stack, self.state, found), (stack, weights, visits, at)

    def _backward_pass(self, call_policy: policy.Policy, kept: Tree, grads: Tree) -> Tree:
        (stack, weights, visits, at), stack_grads = kept, grads[0]
        own_weights = _own_values(self, weights, "weights")
        own_grads: dict[int, Tree] = {}
        for step, visit in zip(self._steps()[::-1], visits[::-1], strict=True):
            n_out, step_weights = step.n_out, _nested(step, "weights", own_weights)
            # Without the barrier, XLA would reuse the forward pass's results, and keep them in memory.
            outputs, output_grads, step_weights, visit = jax.lax.optimization_barrier(
                (stack[:n_out], stack_grads[:n_out], step_weights, visit)
            )
            step_weights = _after(output_grads, step_weights)
            with (
                frames.reopened(call_policy, at, step, step_weights, visit.state, visit.key),
                side_outputs.collecting(),
                choices.replaying(visit.choices),
                error_context.naming(step, outputs),
            ):
                inputs, (input_grads, weight_grads) = step.reverse_and_grad(
                    from_stack(outputs), from_stack(output_grads), step_weights, *visit[:3]
                )
            stack, stack_grads = as_stack(inputs) + stack[n_out:], as_stack(input_grads) + stack_grads[n_out:]
            for owner, grad in _own_values(step, weight_grads, "weights").items():
                is_shared = owner in own_grads
                own_grads[owner] = jax.tree.map(jnp.add, own_grads[owner], grad) if is_shared else grad
        weight_grads = tree.nest(self, "weights", lambda it: own_grads.get(id(it), tree.EMPTY))
        return stack_grads, weight_grads, None, None, None


def _after(grads: Tree, weights: Tree) -> Tree:
    """The same weights, but available only once `grads` are.

    On a CPU, XLA drops barriers before it orders the work. It would then undo steps faster than it takes
    their gradients, and hold the activations of all those in between.
    """
    floats = [it for it in jax.tree.leaves(grads) if jnp.issubdtype(it.dtype, jnp.floating) and it.size]
    either = sum(it[(0,) * it.ndim] for it in floats) > 0
    return jax.tree.map(functools.partial(jnp.where, either), weights, jax.lax.optimization_barrier(weights))


def _out_of_half_precision(x: Any) -> Any:
    """Upcasts to float32, since a subtraction in half precision would not undo an addition."""
    return x.astype(jnp.float32) if jnp.result_type(x) in (jnp.bfloat16, jnp.float16) else x


def _own_values(root: ReversibleLayer, nested: Tree, kind: tree.Kind) -> dict[int, Tree]:
    return {id(layer): own for layer, own in tree.unnest(root, nested, kind)}


def _nested(step: ReversibleLayer, kind: tree.Kind, own_values: dict[int, Tree]) -> Tree:
    """A step's part of the stack's values, with those of layers that it shares with earlier steps."""
    return tree.nest(step, kind, lambda layer: own_values[id(layer)])
