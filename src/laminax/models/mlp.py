"""The multilayer perceptron."""

from collections.abc import Callable, Sequence

from laminax.config import configurable
from laminax.layers import Dense, Flatten, Layer, Relu, Serial

__all__ = ["MLP"]


@configurable
def MLP(
    layer_widths: Sequence[int] = (128, 64),
    activation_fn: Callable[[], Layer] = Relu,
    out_activation: bool = False,
    flatten: bool = True,
    mode: str = "train",
) -> Serial:
    """`Dense` layers of these widths, with an activation between them, and after the last if asked.

    >>> from laminax.shapes import ShapeDtype
    >>> MLP((32, 10)).output_signature(ShapeDtype((8, 28, 28)))
    ShapeDtype((8, 10), float32)
    """
    layers = [layer for width in layer_widths for layer in (Dense(width), activation_fn())]
    return Serial(Flatten() if flatten else None, layers if out_activation else layers[:-1])
