"""The Reformer: a Transformer that trains on long sequences in little memory (Kitaev et al. 2020)."""

import inspect
from collections.abc import Callable, Sequence

from laminax import layers as tl
from laminax.config import configurable
from laminax.errors import ConfigError
from laminax.layers import Layer, Serial

__all__ = ["ReformerLM"]

_D_SRU = 32


@configurable
def ReformerLM(
    vocab_size: int,
    d_model: int = 512,
    d_ff: int = 2048,
    d_attention_key: int = 64,
    d_attention_value: int = 64,
    n_layers: int = 6,
    n_heads: int = 8,
    dropout: float = 0.1,
    max_len: int = 2048,
    attention_type: Callable[..., Layer] | Sequence[Callable[..., Layer]] = tl.SelfAttention,
    pos_type: str | None = None,
    pos_axial_shape: Sequence[int] = (),
    pos_d_axial_embs: Sequence[int] | None = None,
    pos_start_from_zero_prob: float = 1.0,
    pos_max_offset_to_add: int = 0,
    ff_activation: Callable[[], Layer] = tl.FastGelu,
    ff_use_sru: int = 0,
    ff_chunk_size: int = 0,
    *,
    attention_chunk_size: int = 0,
    mode: str = "train",
    keep_activations: bool = False,
) -> Serial:
    """Tokens `[batch, length]` to logits `[batch, length, vocab_size]`, through reversible blocks.

    >>> from laminax.shapes import ShapeDtype
    >>> model = ReformerLM(256, d_model=32, n_layers=2, attention_type=tl.LSHSelfAttention)
    >>> model.output_signature(ShapeDtype((1, 2048), "int32"))
    ShapeDtype((1, 2048, 256), float32)

    `attention_type` takes the arguments of `SelfAttention` or of `CausalAttention`; blocks take turns through
    a list. `pos_type` is None (a trained table), "sin-cos", "axial" or "no". `ff_use_sru` adds that many
    recurrent layers beside each feed-forward one. To save more memory, `ff_chunk_size` positions and
    `attention_chunk_size` rows of the batch can run at a time. See `ReversibleSerial` on `keep_activations`.
    """
    attention_types = attention_type if isinstance(attention_type, Sequence) else [attention_type]
    if not attention_types:
        raise ConfigError("ReformerLM needs at least one attention_type.")

    def positions() -> Layer | None:
        match pos_type:
            case None:
                offsets = pos_start_from_zero_prob, pos_max_offset_to_add
                return tl.PositionalEncoding(
                    max_len, dropout, (-2,), False, *offsets, mode=mode, name="positions"
                )
            case "sin-cos":
                return tl.SinCosPositionalEncoding(mode=mode)
            case "axial":
                return tl.AxialPositionalEncoding(
                    pos_axial_shape, pos_d_axial_embs or (), mode=mode, name="positions"
                )
            case "no":
                return None
        raise ConfigError(f'pos_type is None, "sin-cos", "axial" or "no"; got {pos_type!r}.')

    def attention(build: Callable[..., Layer]) -> Layer:
        if "d_feature" in inspect.signature(build.__init__ if inspect.isclass(build) else build).parameters:
            return build(d_model, n_heads=n_heads, dropout=dropout, mode=mode, name="attention")
        heads = {"n_heads": n_heads, "d_qk": d_attention_key, "d_v": d_attention_value}
        dropouts = {"attention_dropout": dropout, "output_dropout": dropout}
        return build(**heads, **dropouts, causal=True, mode=mode, name="attention")

    def block(index: int) -> Layer:
        return tl.ReversibleSerial(
            tl.ReversibleHalfResidual(
                tl.LayerNorm(name="attention_norm"), attention(attention_types[index % len(attention_types)])
            ),
            tl.ReversibleSwap(),
            tl.ReversibleHalfResidual(
                _feed_forward(d_model, d_ff, ff_activation, dropout, ff_use_sru, ff_chunk_size, mode)
            ),
            tl.ReversibleSwap(),
            name=f"block_{index}",
        )

    blocks = tl.ReversibleSerial(
        [block(index) for index in range(n_layers)], keep_activations=keep_activations
    )
    return Serial(
        tl.ShiftRight(mode=mode),
        tl.Embedding(vocab_size, d_model, name="embedding"),
        tl.Dropout(dropout, mode=mode),
        positions(),
        tl.Dup(),  # vectors, vectors
        # Round the whole stack, as a loop inside it would hide hash buckets from the backward pass.
        tl.Chunk(blocks, attention_chunk_size) if attention_chunk_size else blocks,
        tl.Concatenate(),
        tl.LayerNorm(name="norm"),
        tl.Dropout(dropout, mode=mode),
        tl.Dense(vocab_size, name="logits"),
    )


def _feed_forward(
    d_model: int,
    d_ff: int,
    activation: Callable[[], Layer],
    dropout: float,
    n_sru: int,
    chunk_size: int,
    mode: str,
) -> Layer:
    layer: Layer = Serial(
        tl.LayerNorm(name="norm"),
        tl.Dense(d_ff, name="hidden"),
        tl.Dropout(dropout, mode=mode),
        activation(),
        tl.Dense(d_model, name="output"),
        tl.Dropout(dropout, mode=mode),
        name="feed_forward",
    )
    if chunk_size:
        layer = tl.BatchLeadingAxes(tl.Chunk(layer, chunk_size))
    if not n_sru:
        return layer
    recurrent = Serial(
        tl.LayerNorm(name="norm"),
        tl.Dense(_D_SRU, name="hidden"),
        [tl.SRU(_D_SRU, mode=mode) for _ in range(n_sru)],
        tl.Dense(d_model, name="output"),
        name="recurrent",
    )
    return tl.Residual(recurrent, shortcut=layer)
