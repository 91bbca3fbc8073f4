"""Convolutions, pooling, batch norms, recurrent layers, graphs and shape assertions."""

import numpy as np

from laminax import layers as tl
from tests.layers.contract_cases import TOKENS, Case, X, Y, floats

IMAGES = floats(2, 4, 4, 2)
STARTS = TOKENS == 0
EDGES = np.array([[0, 1], [1, 2], [4, 1]], np.int32)


def plain_cell():
    return tl.Serial(tl.Concatenate(), tl.Dense(3), tl.Dup())


CASES = {
    "AssertFunction": Case(lambda: tl.AssertFunction("...a->...b", tl.Dense(3)), X),
    "AssertShape": Case(lambda: tl.AssertShape("abc,abc"), (X, Y)),
    # Convolution, pooling and norms.
    "AvgPool": Case(lambda: tl.AvgPool((2, 2), (2, 2)), IMAGES),
    "BatchNorm": Case(tl.BatchNorm, IMAGES),
    "CausalConv": Case(lambda: tl.CausalConv(3), X, decodes=True),
    "CausalDepthwiseConv": Case(tl.CausalDepthwiseConv, X, decodes=True),
    "Conv": Case(lambda: tl.Conv(3, (2, 2), (2, 1), "SAME"), IMAGES),
    "Conv1d": Case(lambda: tl.Conv1d(1, 2), X),
    "ConvTranspose": Case(lambda: tl.ConvTranspose(3, (2, 2), (2, 2)), IMAGES),
    "FilterResponseNorm": Case(lambda: tl.FilterResponseNorm(learn_epsilon=True), IMAGES),
    "MaxPool": Case(tl.MaxPool, IMAGES),
    "SumPool": Case(lambda: tl.SumPool((2,), padding="SAME"), X),
    # Recurrence.
    "ConvGRUCell": Case(lambda: tl.ConvGRUCell(2), IMAGES),
    "GRU": Case(lambda: tl.GRU(3), X, decodes=True),
    "GRUCell": Case(lambda: tl.GRUCell(4), (X[:, 0], Y[:, 0])),
    "GeneralGRUCell": Case(lambda: tl.GeneralGRUCell(lambda: tl.Dense(4)), X),
    "LSTM": Case(lambda: tl.LSTM(2, return_state=True, initial_state=True), (X, Y[:, 0])),
    "LSTMCell": Case(lambda: tl.LSTMCell(2), (X[:, 0], Y[:, 0])),
    "MakeZeroState": Case(tl.MakeZeroState, X),
    "Recurrent": Case(lambda: tl.Recurrent(tl.Swap(), 4), X),
    "ResetCore": Case(lambda: tl.ResetCore(plain_cell(), 3), (X, STARTS)),
    "SRU": Case(lambda: tl.SRU(4, tl.ThresholdedLinearUnit()), X),
    # Graphs.
    "GraphConv": Case(lambda: tl.GraphConv(3), (X[0], EDGES)),
}
