"""Classifiers of images `[batch, height, width, channels]`: residual networks, and a small plain one."""

import inspect
from collections.abc import Callable, Sequence

from laminax import layers as tl
from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.errors import ConfigError
from laminax.layers import Conv, Dense, Dropout, Flatten, Layer, MaxPool, Relu, Serial

__all__ = ["ResNet", "Resnet50", "WideResnet"]


@configurable
def ResNet(
    n_classes: int = 10,
    *,
    widths: Sequence[int] = (16, 32, 64),
    n_blocks: int = 2,
    stem_stride: int = 1,
    norm: Callable[..., Layer] = tl.LayerNorm,
    mode: str = "train",
) -> Serial:
    """Images of any size to logits, through pre-activation blocks and a mean over the image (He et al. 2016).

    >>> from laminax.shapes import ShapeDtype
    >>> ResNet(3).output_signature(ShapeDtype((2, 28, 45, 1)))
    ShapeDtype((2, 3), float32)

    Args:
        widths: The channels of each stage. Every stage after the first halves the image's sides.
        n_blocks: How many blocks of two convolutions each stage has.
        stem_stride: The first convolution divides the sides by this, which makes large images cheap.
        norm: The default keeps no running statistics, so the model evaluates as it trains, after any number
            of steps and at any batch size. The paper's is `BatchNorm`.
    """
    require_counts("ResNet", n_classes=n_classes, n_blocks=n_blocks, stem_stride=stem_stride)
    if not isinstance(widths, Sequence) or not widths:
        raise ConfigError(
            f"ResNet needs widths to list each stage's channels, as in (16, 32); got {widths!r}."
        )
    norm_options = {"mode": mode} if "mode" in inspect.signature(norm).parameters else {}

    def activation(name: str) -> Layer:
        return Serial(norm(**norm_options), Relu(), name=name)

    def block(width: int, stride: int, index: int) -> Layer:
        body = [
            [activation("norm_0"), _conv(width, 3, stride, "conv_0")],
            [activation("norm_1"), _conv(width, 3, 1, "conv_1")],
        ]
        shortcut = _conv(width, 1, stride, "shortcut") if stride > 1 else None
        return tl.Residual(body, shortcut=shortcut, name=f"block_{index}")

    def stage(number: int, width: int) -> Layer:
        blocks = [block(width, 2 if number and not index else 1, index) for index in range(n_blocks)]
        return Serial(blocks, name=f"stage_{number}")

    return Serial(
        [tl.ToFloat(), _conv(widths[0], 2 * stem_stride + 1, stem_stride, "stem")],
        [stage(number, width) for number, width in enumerate(widths)],
        [activation("norm"), tl.Mean(axis=(-3, -2)), Dense(n_classes, name="logits")],
    )


@configurable
def Resnet50(
    d_hidden: int = 64,
    n_output_classes: int = 1001,
    mode: str = "train",
    norm: Callable[..., Layer] = tl.BatchNorm,
    non_linearity: Callable[[], Layer] = tl.Relu,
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
        return [tl.Residual(body, shortcut=shortcut, name=f"block_{index}"), non_linearity()]

    def stage(number: int, n_blocks: int, stride: int) -> Layer:
        blocks = [block(d_hidden * 2**number, 1 if index else stride, index) for index in range(n_blocks)]
        return Serial(blocks, name=f"stage_{number}")

    return Serial(
        tl.ToFloat(),
        [conv(d_hidden, 7, 2, "stem"), non_linearity(), tl.MaxPool((3, 3), (2, 2))],
        [stage(0, 3, stride=1), stage(1, 4, stride=2), stage(2, 6, stride=2), stage(3, 3, stride=2)],
        [tl.AvgPool((7, 7)), tl.Flatten(), tl.Dense(n_output_classes, name="logits")],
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
        return [tl.BatchNorm(momentum=bn_momentum, mode=mode, name=name), tl.Relu()]

    def block(width: int, stride: int, index: int) -> Layer:
        first = [activation("norm_0"), _conv(width, 3, stride, "conv_0")]
        return Serial(first, activation("norm_1"), _conv(width, 3, 1, "conv_1"), name=f"block_{index}")

    def group(number: int, stride: int) -> Layer:
        width = 16 * 2**number * widen_factor
        return Serial(
            tl.Residual(block(width, stride, 0), shortcut=_conv(width, 3, stride, "shortcut")),
            tl.Residual([block(width, 1, index) for index in range(1, n_blocks)]),
            name=f"group_{number}",
        )

    return Serial(
        [tl.ToFloat(), _conv(16, 3, 1, "stem")],
        [group(0, stride=1), group(1, stride=2), group(2, stride=2)],
        [activation("norm"), tl.AvgPool((8, 8)), tl.Flatten(), tl.Dense(n_output_classes, name="logits")],
    )


def _conv(filters: int, size: int, stride: int, name: str = "conv") -> Layer:
    return tl.Conv(filters, (size, size), (stride, stride), "SAME", name=name)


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
