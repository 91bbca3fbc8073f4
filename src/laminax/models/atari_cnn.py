"""A convolutional body for agents that see a screen."""

from collections.abc import Sequence

from laminax.config import configurable
from laminax.layers import Branch, Concatenate, Conv, Dense, Flatten, Fn, Relu, Serial, ShiftRight

__all__ = ["AtariCnn"]


@configurable
def AtariCnn(
    n_frames: int = 4, hidden_sizes: Sequence[int] = (32, 32), output_size: int = 128, mode: str = "train"
) -> Serial:
    """Frames `[batch, time, height, width, channels]` of bytes to a vector for each time.

    Each frame is seen together with the `n_frames - 1` before it, which shows what is moving.

    >>> from laminax.shapes import ShapeDtype
    >>> AtariCnn().output_signature(ShapeDtype((2, 5, 84, 84, 1), "uint8"))
    ShapeDtype((2, 5, 128), float32)
    """
    earlier = [ShiftRight(delay) for delay in range(1, n_frames)]
    return Serial(
        Fn("ToUnitRange", lambda frames: frames / 255.0),
        [Branch(None, *earlier), Concatenate(n_frames)] if earlier else [],
        [
            [Conv(filters, (5, 5), (2, 2), "SAME", name=f"conv_{index}"), Relu()]
            for index, filters in enumerate(hidden_sizes)
        ],
        [Flatten(n_axes_to_keep=2), Dense(output_size, name="features"), Relu()],
    )
