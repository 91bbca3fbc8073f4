"""Combinators that loop and choose inside the compiled program."""

from typing import Any

import jax
import jax.numpy as jnp

from laminax import shapes
from laminax.config import configurable
from laminax.errors import ConfigError, LayerError
from laminax.fastmath import random
from laminax.layers.base import Layer, frames, id_checks, tree
from laminax.layers.base.caches import Cursor
from laminax.layers.combinators.composition import as_layer
from laminax.layers.combinators.routing import Select
from laminax.layers.combinators.stack import Combinator, Stack, apply, as_stack, from_stack, outputs_of
from laminax.trees import Tree


@configurable
class Scan(Combinator):
    """Runs a layer at each position of an axis. Its last `n_carry` outputs are its last inputs at the next.

    >>> from laminax.layers import Fn, to_list
    >>> add = Fn("Add", lambda x, total: (x + total, x + total), n_out=2)
    >>> to_list(Scan(add)((jnp.array([1, 2, 3]), jnp.array(0))))
    [[1, 3, 6], 6]

    With `remat`, gradients recompute each step instead of keeping it. In `predict` mode, each call goes on
    from the carry that the last one ended with.
    """

    def __init__(
        self, layer: Layer, axis: int = 0, n_carry: int = 1, remat: bool = False, mode: str = "train"
    ) -> None:
        self.body = body = as_layer(layer)
        if not 0 <= n_carry < body.n_in or n_carry > body.n_out:
            raise ConfigError(
                f"Scan cannot carry {n_carry} values through {body.name}, which takes {body.n_in} and gives "
                f"{body.n_out}: at least one input must be left to scan over."
            )
        super().__init__([body], body.n_in, body.n_out)
        self._axis, self._n_scanned, self._remat, self._mode = axis, body.n_in - n_carry, remat, mode

    def init_weights_and_state(self, input_signature: Tree) -> None:
        def one_position(sequence: shapes.ShapeDtype) -> shapes.ShapeDtype:
            shape = list(sequence.shape)
            del shape[self._axis]
            return sequence.replace(shape=shape)

        sequences, carry = self._parts(input_signature)
        self.body.init(from_stack(jax.tree.map(one_position, sequences) + carry))

    def forward(self, inputs: Any) -> Any:
        outputs, carry = self._scan(*self._parts(inputs))
        return from_stack(outputs + carry)

    def rows_and_length(self, inputs: Any) -> tuple[int, int]:
        shape = jnp.moveaxis(jax.tree.leaves(inputs)[0], self._axis, 0).shape
        return shape[1] if len(shape) > 1 else 1, shape[0]

    def init_cache(self, inputs: Any, capacity: int | None) -> Stack:
        return self._parts(inputs)[1]

    def decode(self, inputs: Any, cache: Stack, cursor: Cursor) -> tuple[Any, Stack]:
        outputs, carry = self._scan(
            self._parts(inputs)[0], cache, cursor.count if cursor.has_padding else None
        )
        return from_stack(outputs + carry), carry

    def _parts(self, inputs: Any) -> tuple[Stack, Stack]:
        stack = as_stack(inputs)
        return stack[: self._n_scanned], stack[self._n_scanned : self.n_in]

    def _scan(self, sequences: Stack, carry: Stack, lengths: jax.Array | None = None) -> tuple[Stack, Stack]:
        weights, key, n_outputs = self.body.weights, self.rng, self.n_out - len(carry)

        def step(carried: tuple[Stack, Tree], scanned: tuple[jax.Array, Stack]) -> Any:
            (carry, state), (position, items) = carried, scanned
            with id_checks.collecting() as id_ranges:
                result, state = self.body.pure_fn(
                    from_stack(items + carry), weights, state, random.derive(key, position)
                )
            stack = outputs_of(self.body, result)
            new_carry = stack[n_outputs:]
            if lengths is not None:  # Padding leaves a row's carry as it was.
                new_carry = jax.tree.map(
                    lambda new, old: jnp.where(position < lengths, new.T, old.T).T, new_carry, carry
                )
            return (new_carry, state), (stack[:n_outputs], id_ranges)

        sequences = jax.tree.map(lambda sequence: jnp.moveaxis(sequence, self._axis, 0), sequences)
        positions = jnp.arange(jax.tree.leaves(sequences)[0].shape[0])
        (carry, self.body.state), (outputs, id_ranges) = jax.lax.scan(
            jax.checkpoint(step, prevent_cse=False) if self._remat else step,
            (carry, self.body.state),
            (positions, sequences),
        )
        id_checks.pass_on(id_ranges)
        return jax.tree.map(lambda output: jnp.moveaxis(output, 0, self._axis), outputs), carry


@configurable
class Cond(Combinator):
    """Runs `true` or `false` on the values under those from which `cond` computes one boolean.

    >>> from laminax.layers import Fn, Negate
    >>> int(Cond(Fn("IsPositive", lambda x: x > 0), Negate())((1, 5)))
    -5

    With no `false`, the values pass through.
    """

    def __init__(self, cond: Layer, true: Layer, false: Layer | None = None, name: str | None = None) -> None:
        cond, true = as_layer(cond), as_layer(true)
        false = Select(range(true.n_in)) if false is None else as_layer(false)
        if cond.n_out != 1:
            raise ConfigError(f"Cond needs a condition with one output; {cond.name} has {cond.n_out}.")
        if (true.n_in, true.n_out) != (false.n_in, false.n_out):
            raise ConfigError(
                f"Cond needs branches that take and give alike, got {true.n_in} to {true.n_out} values "
                f"and {false.n_in} to {false.n_out}."
            )
        super().__init__([cond, true, false], cond.n_in + true.n_in, true.n_out, name)

    def init_weights_and_state(self, input_signature: Tree) -> None:
        cond, *branches = self._sublayers
        for branch in branches:
            branch.init(from_stack(as_stack(input_signature)[cond.n_in : self.n_in]))

    def forward(self, inputs: Any) -> Any:
        cond, true, false = self._sublayers
        choice, *operands = apply(cond, as_stack(inputs))
        if jnp.size(choice) != 1:
            raise LayerError(f"needs one boolean from {cond.name}, got {shapes.describe(choice)}.")
        weights, state, key = self.weights, self.state, self.rng

        def run(branch: Layer) -> tuple[Stack, Tree]:
            with frames.opened(self, weights, state, key):  # One frame for both, which may share layers.
                return apply(branch, tuple(operands)), self.state

        outputs, self.state = jax.lax.cond(jnp.reshape(choice, ()), lambda: run(true), lambda: run(false))
        return from_stack(outputs)


@configurable
class Chunk(Combinator):
    """Runs a layer on `chunk_size` rows of the batch at a time, to save memory.

    A batch that the size does not divide runs whole, or is an error if `pass_unchunkable` is false.
    """

    def __init__(self, layer: Layer, chunk_size: int, pass_unchunkable: bool = True) -> None:
        self._scan = Scan(layer, n_carry=0, remat=True)
        super().__init__(
            [self._scan], self._scan.n_in, self._scan.n_out, sublayers_to_print=[self._scan.body]
        )
        self._chunk_size, self._pass_unchunkable = chunk_size, pass_unchunkable

    def forward(self, inputs: Any) -> Any:
        size, n_rows = self._chunk_size, jax.tree.leaves(inputs)[0].shape[0]
        if not isinstance(n_rows, int):  # An export's batch size is free.
            return self._scan.body(inputs)
        if size > 0 and n_rows % size and not self._pass_unchunkable:
            raise LayerError(f"cannot cut a batch of {n_rows} into chunks of {size}.")
        # A decoding cache holds every row, so it cannot be cut.
        if size < 1 or n_rows % size or any(it.mode == "predict" for it, _ in tree.walk(self)):
            return self._scan.body(inputs)
        chunks = jax.tree.map(lambda x: x.reshape(n_rows // size, size, *x.shape[1:]), inputs)
        return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:]), self._scan(chunks))
