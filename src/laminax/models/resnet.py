"""Residual networks for images `[batch, height, width, channels]`."""

from collections.abc import Callable

from laminax.config import configurable
from laminax.layers import (
    AvgPool,
    BatchNorm,
    Conv,
    Dense,
    Flatten,
    Layer,
    MaxPool,
    Relu,
    Residual,
    Serial,
    ToFloat,
)

__all__ = ["Resnet50", "WideResnet"]


@configurable
def Resnet50(
    d_hidden: int = 64,
    n_output_classes: int = 1001,
    mode: str = "train",
    norm: Callable[..., Layer] = BatchNorm,
    non_linearity: Callable[[], Layer] = Relu,
) -> Serial:
    """Images of 224 by 224 to logits, through sixteen bottleneck blocks (He et al. 2016).

    >>> from laminax.shapes import ShapeDtype
    >>> Resnet50(n_output_classes=10).output_signature(ShapeDtype((2, 224, 224, 3)))
    ShapeDtype((2, 10), float32)
    """

    def conv(filters: int, size: int, stride: int, name: str) -> Layer:
        return Serial(_conv(filters, size, stride), norm(mode=mode), name=name)

    def block(width: int, stride: int, index: int) -> list[Layer]:
        body = [
            [conv(width, 1, stride, "narrow"), non_linearity()],
            [conv(width, 3, 1, "mix"), non_linearity()],
            conv(4 * width, 1, 1, "widen"),
        ]
        shortcut = None if index else conv(4 * width, 1, stride, "shortcut")
        return [Residual(body, shortcut=shortcut, name=f"block_{index}"), non_linearity()]

    def stage(number: int, n_blocks: int, stride: int) -> Layer:
        blocks = [block(d_hidden * 2**number, 1 if index else stride, index) for index in range(n_blocks)]
        return Serial(blocks, name=f"stage_{number}")

    return Serial(
        ToFloat(),
        [conv(d_hidden, 7, 2, "stem"), non_linearity(), MaxPool((3, 3), (2, 2))],
        [stage(0, 3, stride=1), stage(1, 4, stride=2), stage(2, 6, stride=2), stage(3, 3, stride=2)],
        [AvgPool((7, 7)), Flatten(), Dense(n_output_classes, name="logits")],
    )


@configurable
def WideResnet(
    n_blocks: int = 3,
    widen_factor: int = 1,
    n_output_classes: int = 10,
    bn_momentum: float = 0.9,
    mode: str = "train",
) -> Serial:
    """Images of 32 by 32 to logits, through three groups of blocks (Zagoruyko and Komodakis 2016).

    >>> from laminax.shapes import ShapeDtype
    >>> WideResnet().output_signature(ShapeDtype((2, 32, 32, 3)))
    ShapeDtype((2, 10), float32)

    Unlike the paper's, and like Trax's, a group has one shortcut round all of its blocks after the first.
    """

    def activation(name: str) -> list[Layer]:
        return [BatchNorm(momentum=bn_momentum, mode=mode, name=name), Relu()]

    def block(width: int, stride: int, index: int) -> Layer:
        first = [activation("norm_0"), _conv(width, 3, stride, "conv_0")]
        return Serial(first, activation("norm_1"), _conv(width, 3, 1, "conv_1"), name=f"block_{index}")

    def group(number: int, stride: int) -> Layer:
        width = 16 * 2**number * widen_factor
        return Serial(
            Residual(block(width, stride, 0), shortcut=_conv(width, 3, stride, "shortcut")),
            Residual([block(width, 1, index) for index in range(1, n_blocks)]),
            name=f"group_{number}",
        )

    return Serial(
        [ToFloat(), _conv(16, 3, 1, "stem")],
        [group(0, stride=1), group(1, stride=2), group(2, stride=2)],
        [activation("norm"), AvgPool((8, 8)), Flatten(), Dense(n_output_classes, name="logits")],
    )


def _conv(filters: int, size: int, stride: int, name: str = "conv") -> Layer:
    return Conv(filters, (size, size), (stride, stride), "SAME", name=name)
