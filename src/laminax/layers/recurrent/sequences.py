"""Layers that run a cell along axis 1 of `[batch, length, width]`."""

from typing import Any

import jax
import jax.numpy as jnp

from laminax.config import configurable
from laminax.errors import ConfigError, LayerError
from laminax.layers.base import Fn, Layer
from laminax.layers.base.caches import Cursor
from laminax.layers.combinators import Composite, Scan, Select, Serial
from laminax.layers.combinators.stack import Combinator
from laminax.layers.recurrent.cells import GatedCell, GRUCell, LSTMCell, require_sequences, zero_state
from laminax.layers.recurrent.unrolling import Marks, unroll


@configurable
class Recurrent(Composite):
    """Runs any cell, a layer from an input and a state to an output and a state, along a sequence.

    >>> from laminax.layers import Add, Dup
    >>> Recurrent(Serial(Add(), Dup()), d_state=1)(jnp.ones((1, 3, 1))).tolist()
    [[[1.0], [2.0], [3.0]]]

    The state starts as zeros `[batch, d_state]`; an `LSTMCell` or a `GRUCell` knows its own width. With
    `initial_state` it is the last input instead, and with `return_state` the last state is a second output.
    In `predict` mode, each call goes on from the state that the last one left.
    """

    _resets = False  # Whether a second input marks where episodes start.

    def __init__(
        self,
        cell: Layer,
        d_state: int | None = None,
        *,
        mode: str = "train",
        return_state: bool = False,
        initial_state: bool = False,
        name: str | None = None,
    ) -> None:
        if not isinstance(cell, Layer) or (cell.n_in, cell.n_out) != (2, 2):
            raise ConfigError(f"A cell is a layer with two inputs and two outputs, got {cell!r}.")
        width = d_state or getattr(cell, "d_state", 0)
        if not width and not initial_state:
            raise ConfigError(f"Give d_state, the width of the state that {cell.name} carries.")

        def start(*sequences: jax.Array) -> tuple[jax.Array, ...]:
            return *sequences, zero_state(sequences[0], width)

        if isinstance(cell, GatedCell) and type(cell).forward is GatedCell.forward:
            scan: Layer = _GatedScan(cell, self._resets, mode)
        else:
            body = Serial(Fn("Reset", _reset, n_out=2), cell) if self._resets else cell
            scan = Scan(body, axis=1, mode=mode)
        super().__init__(
            None if initial_state else Fn(self._kind, start, n_in=scan.n_in - 1, n_out=scan.n_in),
            scan,  # outputs, state
            None if return_state else Select([0], n_in=2),
            name=name,
        )


def _reset(x: jax.Array, is_start: jax.Array, state: Any) -> tuple[jax.Array, Any]:
    return x, jax.tree.map(lambda part: jnp.where(is_start, 0, part.T).T, state)


class _GatedScan(Combinator):
    """What `Scan(cell, axis=1)` computes, for a cell that lets most of its work leave the loop."""

    def __init__(self, cell: GatedCell, resets: bool, mode: str) -> None:
        super().__init__([cell], n_in=2 + resets, n_out=2)
        self._cell, self._mode = cell, mode

    def init_weights_and_state(self, input_signature: Any) -> None:
        x, *_, state = input_signature
        self._cell.init((x.replace(shape=x.shape[:1] + x.shape[2:]), state))

    def forward(self, inputs: Any) -> tuple[jax.Array, jax.Array]:
        return self._scan(inputs[:-1], inputs[-1], padding=None)

    def init_cache(self, inputs: Any, capacity: int | None) -> jax.Array:
        return inputs[-1]

    def decode(self, inputs: Any, cache: jax.Array, cursor: Cursor) -> tuple[Any, jax.Array]:
        padding = jnp.arange(cursor.length)[:, None, None] >= cursor.count[:, None]
        outputs, state = self._scan(inputs[:-1], cache, padding if cursor.has_padding else None)
        return (outputs, state), state

    def _scan(
        self, sequences: Any, state: jax.Array, padding: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        x, *starts = sequences
        require_sequences(x)
        if starts and starts[0].shape != x.shape[:2]:
            raise LayerError(
                f"needs episode starts of shape {list(x.shape[:2])}, got {list(starts[0].shape)}."
            )
        marks = Marks(starts[0].T[..., None] != 0 if starts else None, padding)
        outputs, parts = unroll(self._cell.step, *self._cell.prepare(x.swapaxes(0, 1), state), marks)
        return outputs.swapaxes(0, 1), jnp.concatenate(parts, axis=-1)

    @property
    def _kind(self) -> str:
        return "Scan"


class _OfOneKindOfCell(Recurrent):
    """`Recurrent`, with a cell that it makes itself."""

    _cell_class: Any

    def __init__(
        self,
        n_units: int,
        mode: str = "train",
        return_state: bool = False,
        initial_state: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        cell = self._cell_class(n_units, name="cell")
        name = name or f"{self._kind}_{n_units}"
        super().__init__(
            cell, None, mode=mode, return_state=return_state, initial_state=initial_state, name=name
        )
        self._sublayers_to_print = []


@configurable
class LSTM(_OfOneKindOfCell):
    """An `LSTMCell` along `[batch, length, width]`, of any width. See `Recurrent` for the options.

    >>> from laminax.shapes import ShapeDtype
    >>> LSTM(8, return_state=True).output_signature(ShapeDtype((2, 5, 3)))
    (ShapeDtype((2, 5, 8), float32), ShapeDtype((2, 16), float32))
    """

    _cell_class = LSTMCell


@configurable
class GRU(_OfOneKindOfCell):
    """A `GRUCell` along `[batch, length, width]`, of any width. See `Recurrent` for the options.

    >>> from laminax.shapes import ShapeDtype
    >>> GRU(8).output_signature(ShapeDtype((2, 5, 3)))
    ShapeDtype((2, 5, 8), float32)
    """

    _cell_class = GRUCell

    def __init__(
        self,
        n_units: int,
        mode: str = "train",
        *,
        return_state: bool = False,
        initial_state: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(n_units, mode, return_state, initial_state, name=name)


@configurable
class ResetCore(Recurrent):
    """`Recurrent` over rows that hold several episodes, whose second input marks where each one starts.

    The state is zeroed before each marked position, so no value or gradient crosses between episodes.

    >>> from laminax.layers import Add, Dup
    >>> count = ResetCore(Serial(Add(), Dup()), d_state=1)
    >>> count((jnp.ones((1, 4, 1)), jnp.array([[True, False, True, False]]))).tolist()
    [[[1.0], [2.0], [1.0], [2.0]]]
    """

    _resets = True

    # Inherited, it would also take the gin bindings that are meant for `Recurrent`.
    def __init__(
        self,
        cell: Layer,
        d_state: int | None = None,
        *,
        mode: str = "train",
        return_state: bool = False,
        initial_state: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            cell, d_state, mode=mode, return_state=return_state, initial_state=initial_state, name=name
        )
