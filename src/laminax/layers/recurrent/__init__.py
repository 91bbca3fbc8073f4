"""Layers that carry a state from each position of a sequence to the next."""

# ruff: noqa: F401 - The public path of these names is `laminax.layers`.
from laminax.layers.recurrent.cells import GRUCell, LSTMCell, MakeZeroState
from laminax.layers.recurrent.general_gru import ConvGRUCell, GeneralGRUCell
from laminax.layers.recurrent.sequences import GRU, LSTM, Recurrent, ResetCore
from laminax.layers.recurrent.sru import SRU
