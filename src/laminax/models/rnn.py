"""Recurrent models of sequences."""

from collections.abc import Callable

from laminax import layers as tl
from laminax.config import configurable
from laminax.layers import Layer, Serial

__all__ = ["GRULM", "RNNLM", "LSTMSeq2SeqAttn"]


@configurable
def RNNLM(
    vocab_size: int,
    d_model: int = 512,
    n_layers: int = 2,
    rnn_cell: Callable[..., Layer] = tl.LSTMCell,
    rnn_cell_d_state_multiplier: int = 2,
    dropout: float = 0.1,
    mode: str = "train",
) -> Serial:
    """Tokens `[batch, length]` to logits `[batch, length, vocab_size]`, each from the tokens before it.

    >>> from laminax.shapes import ShapeDtype
    >>> RNNLM(256, d_model=32).output_signature(ShapeDtype((2, 9), "int32"))
    ShapeDtype((2, 9, 256), float32)

    `rnn_cell(n_units=d_model)` makes each layer's cell. Its state is `rnn_cell_d_state_multiplier` times as
    wide, unless the cell has a `d_state` of its own, as the built-in ones do.
    """

    def recurrent(index: int) -> Layer:
        cell = rnn_cell(n_units=d_model)
        d_state = getattr(cell, "d_state", d_model * rnn_cell_d_state_multiplier)
        return tl.Recurrent(cell, d_state, mode=mode, name=f"layer_{index}")

    return Serial(
        tl.ShiftRight(mode=mode),
        tl.Embedding(vocab_size, d_model, name="embedding"),
        tl.Dropout(dropout, mode=mode),
        [recurrent(index) for index in range(n_layers)],
        tl.Dense(vocab_size, name="logits"),
    )


@configurable
def GRULM(vocab_size: int = 256, d_model: int = 512, n_layers: int = 1, mode: str = "train") -> Serial:
    """Tokens to logits, each from the tokens before it, through `GRU` layers.

    >>> from laminax.shapes import ShapeDtype
    >>> GRULM(d_model=32).output_signature(ShapeDtype((2, 9), "int32"))
    ShapeDtype((2, 9, 256), float32)
    """
    return Serial(
        tl.ShiftRight(mode=mode),
        tl.Embedding(vocab_size, d_model, name="embedding"),
        [tl.GRU(d_model, mode, name=f"layer_{index}") for index in range(n_layers)],
        tl.Dense(vocab_size, name="logits"),
    )


@configurable
def LSTMSeq2SeqAttn(
    input_vocab_size: int = 256,
    target_vocab_size: int = 256,
    d_model: int = 512,
    n_encoder_layers: int = 2,
    n_decoder_layers: int = 2,
    n_attention_heads: int = 1,
    attention_dropout: float = 0.0,
    mode: str = "train",
) -> Serial:
    """Source and target tokens to the log-probabilities of each target token, and the targets again.

    One LSTM reads the targets so far and attends to the encoded source; the decoder's layers follow it.

    >>> from laminax.shapes import ShapeDtype
    >>> tokens = ShapeDtype((2, 9), "int32"), ShapeDtype((2, 7), "int32")
    >>> LSTMSeq2SeqAttn(d_model=32).output_signature(tokens)[0]
    ShapeDtype((2, 7, 256), float32)
    """

    def lstms(n_layers: int) -> list[Layer]:
        return [tl.LSTM(d_model, mode, name=f"layer_{index}") for index in range(n_layers)]

    def reader(vocab_size: int, n_layers: int, name: str) -> Layer:
        return Serial(tl.Embedding(vocab_size, d_model, name="embedding"), lstms(n_layers), name=name)

    encoder = tl.Cache(reader(input_vocab_size, n_encoder_layers, "encoder"), mode=mode)
    pre_decoder = [tl.ShiftRight(mode=mode), reader(target_vocab_size, 1, "pre_decoder")]
    return Serial(
        tl.Select([0, 1, 0, 1]),  # source, target, source, target
        tl.Parallel(encoder, pre_decoder, tl.PaddingMask()),  # encoded, queries, mask, target
        tl.Select([1, 0, 0]),  # queries, encoded, encoded, mask, target
        tl.Residual(tl.AttentionQKV(d_model, n_attention_heads, attention_dropout, mode, name="attention")),
        tl.Select([0], n_in=2),  # vectors, target
        Serial(lstms(n_decoder_layers), name="decoder"),
        tl.Dense(target_vocab_size, name="logits"),
        tl.LogSoftmax(),
    )
