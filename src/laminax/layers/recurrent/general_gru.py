"""GRU gating round any transform, for a state that is the only input, as in the Neural GPU."""

from collections.abc import Callable, Sequence

from laminax.config import configurable
from laminax.layers.activations import Sigmoid, Tanh
from laminax.layers.base import Fn, Layer
from laminax.layers.combinators import Branch, Composite, Gate, Multiply, Serial
from laminax.layers.convolution import Conv
from laminax.layers.core import Dropout


@configurable
class GeneralGRUCell(Composite):
    """`u * memory(x) + (1 - u) * tanh(transform(r * x))`, where `u` and `r` are gates on transforms of `x`.

    >>> from laminax.layers import Dense
    >>> from laminax.shapes import ShapeDtype
    >>> GeneralGRUCell(lambda: Dense(4)).output_signature(ShapeDtype((2, 4)))
    ShapeDtype((2, 4), float32)

    The first four arguments make layers; `candidate_transform` is called three times.
    """

    def __init__(
        self,
        candidate_transform: Callable[[], Layer],
        memory_transform_fn: Callable[[], Layer] | None = None,
        gate_nonlinearity: Callable[[], Layer] = Sigmoid,
        candidate_nonlinearity: Callable[[], Layer] = Tanh,
        dropout_rate_c: float = 0.1,
        sigmoid_bias: float = 0.5,
        *,
        mode: str = "train",
        name: str | None = None,
    ) -> None:
        def gate(name: str) -> Layer:
            shift = Fn("AddSigmoidBias", lambda x: x + sigmoid_bias)
            return Serial(candidate_transform(), shift, gate_nonlinearity(), name=name)

        memory = Serial(memory_transform_fn() if memory_transform_fn else None, name="memory")
        candidate = [
            Branch(None, gate("reset")),
            Multiply(),
            Serial(candidate_transform(), candidate_nonlinearity(), name="candidate"),
            Dropout(dropout_rate_c, mode=mode),
        ]
        super().__init__(Branch(memory, gate("update"), candidate), Gate(), name=name)


@configurable
def ConvGRUCell(
    n_units: int, kernel_size: Sequence[int] = (3, 3), *, mode: str = "train", name: str | None = None
) -> Layer:
    """`GeneralGRUCell` of convolutions, on images with `n_units` channels (Kaiser and Sutskever 2016).

    >>> from laminax.shapes import ShapeDtype
    >>> ConvGRUCell(3).output_signature(ShapeDtype((2, 8, 8, 3)))
    ShapeDtype((2, 8, 8, 3), float32)
    """
    return GeneralGRUCell(lambda: Conv(n_units, kernel_size, padding="SAME"), mode=mode, name=name)
