"""Layers that carry a state from each position of a sequence to the next."""

from laminax.layers.recurrent.cells import GRUCell, LSTMCell, MakeZeroState
from laminax.layers.recurrent.general_gru import ConvGRUCell, GeneralGRUCell
from laminax.layers.recurrent.sequences import GRU, LSTM, Recurrent, ResetCore
from laminax.layers.recurrent.sru import SRU

__all__ = [
    "GRU",
    "LSTM",
    "SRU",
    "ConvGRUCell",
    "GRUCell",
    "GeneralGRUCell",
    "LSTMCell",
    "MakeZeroState",
    "Recurrent",
    "ResetCore",
]
