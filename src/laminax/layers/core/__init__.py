"""The basic layers."""

from laminax.layers.core.arithmetic import (
    ArgMax,
    Flatten,
    LogSoftmax,
    LogSumExp,
    Max,
    Mean,
    Min,
    Negate,
    PrintShape,
    Softmax,
    StopGradient,
    Sum,
    ThresholdToBinary,
    ToFloat,
)
from laminax.layers.core.linear import Dense, Embedding, Unembedding, Weights
from laminax.layers.core.locally_connected import LocallyConnected1d
from laminax.layers.core.noise import Dropout, RandomUniform
from laminax.layers.core.probability import (
    log_gaussian_diag_pdf,
    log_gaussian_pdf,
    log_softmax,
    logsoftmax_sample,
    one_hot,
)

__all__ = [
    "ArgMax",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "LocallyConnected1d",
    "LogSoftmax",
    "LogSumExp",
    "Max",
    "Mean",
    "Min",
    "Negate",
    "PrintShape",
    "RandomUniform",
    "Softmax",
    "StopGradient",
    "Sum",
    "ThresholdToBinary",
    "ToFloat",
    "Unembedding",
    "Weights",
    "log_gaussian_diag_pdf",
    "log_gaussian_pdf",
    "log_softmax",
    "logsoftmax_sample",
    "one_hot",
]
