"""A small convolutional classifier."""

from collections.abc import Sequence

from laminax.config import configurable
from laminax.layers import Conv, Dense, Dropout, Flatten, MaxPool, Relu, Serial


@configurable
def ConvNet(
    filters: Sequence[int] = (32, 64),
    d_hidden: int = 128,
    n_classes: int = 10,
    *,
    dropout: float = 0.25,
    mode: str = "train",
) -> Serial:
    """Images to logits: a convolution and a pool for each of `filters`, then one hidden layer.

    >>> from laminax.shapes import ShapeDtype
    >>> ConvNet().output_signature(ShapeDtype((8, 28, 28, 1)))
    ShapeDtype((8, 10), float32)
    """
    # Relu and MaxPool commute, and this order leaves Relu a quarter of the values.
    stages = [
        [Conv(width, (3, 3), name=f"conv_{index}"), MaxPool((2, 2), strides=(2, 2)), Relu()]
        for index, width in enumerate(filters)
    ]
    return Serial(
        stages,
        [Flatten(), Dense(d_hidden, name="hidden"), Relu(), Dropout(dropout, mode=mode)],
        Dense(n_classes, name="logits"),
    )
