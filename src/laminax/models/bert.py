"""BERT: a post-norm Transformer encoder (Devlin et al. 2019)."""

from collections.abc import Callable
from typing import TypeAlias

from laminax.arguments import PathLike
from laminax.config import configurable
from laminax.errors import ConfigError
from laminax.layers import (
    Add,
    Attention,
    Branch,
    Dense,
    Dropout,
    Embedding,
    FeedForward,
    Fn,
    Gelu,
    Layer,
    LayerNorm,
    PaddingMask,
    Parallel,
    PositionalEncoding,
    Residual,
    Select,
    Serial,
    Tanh,
)
from laminax.layers.base import tree
from laminax.models.bert_heads import SMALL_NORMAL, BERTMLMHead
from laminax.shapes import ShapeDtype

Head: TypeAlias = Layer | Callable[[], Layer]


class RandomPositions(PositionalEncoding):
    """Trained positions that start as small as the embeddings, which sinusoids would drown."""

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        self.weights = SMALL_NORMAL((self.max_len, input_signature.shape[-1]), self.rng)


@configurable
def BERT(
    d_model: int = 768,
    vocab_size: int = 30522,
    max_len: int = 512,
    type_vocab_size: int = 2,
    n_heads: int = 12,
    d_ff: int = 3072,
    n_layers: int = 12,
    head: Head | None = None,
    init_checkpoint: PathLike | None = None,
    mode: str = "eval",
    *,
    dropout: float = 0.1,
    attention_dropout: float = 0.1,
    ff_activation: Callable[[], Layer] = Gelu,
    epsilon: float = 1e-12,
    pad_id: int = 0,
) -> Serial:
    """`(token_ids, type_ids, idx)` to `(pooled, sequence)`, or to what `head` makes of those.

    >>> ids = ShapeDtype((2, 9), "int32")
    >>> BERT(d_model=8, n_heads=2, d_ff=16, n_layers=1).output_signature((ids, ids, ids))
    (ShapeDtype((2, 8), float32), ShapeDtype((2, 9, 8), float32))

    `idx` is ignored, and no position attends to a `pad_id`. `head` is a layer, or makes one; it takes on the
    model's mode. Dropout is off unless `mode` is "train".

    `init_checkpoint` is anything that `from_pretrained` takes. The checkpoint then decides every setting
    that is left at its default.
    """
    if init_checkpoint is not None:
        arguments = dict(locals())
        from laminax.models.pretrained.importing import from_arguments  # It builds on this module.

        return from_arguments(BERT, "bert", arguments)

    def block(name: str) -> Layer:
        attention = Attention(d_model, n_heads, attention_dropout, mode, name="attention")
        feed_forward = FeedForward(d_model, d_ff, activation=ff_activation, mode=mode, name="feed_forward")
        return Serial(
            Residual(attention, Dropout(dropout, mode=mode)),
            LayerNorm(epsilon=epsilon, name="attention_norm"),
            Residual(feed_forward, Dropout(dropout, mode=mode)),
            LayerNorm(epsilon=epsilon, name="feed_forward_norm"),
            name=name,
        )

    tokens = Embedding(vocab_size, d_model, kernel_initializer=SMALL_NORMAL, name="tokens")
    embeddings = Serial(
        Parallel(tokens, Embedding(type_vocab_size, d_model, kernel_initializer=SMALL_NORMAL, name="types")),
        Add(),
        RandomPositions(max_len, mode=mode, name="positions"),
        LayerNorm(epsilon=epsilon, name="norm"),
        Dropout(dropout, mode=mode),
        name="embeddings",
    )
    pooler = [Fn("FirstToken", lambda x: x[:, 0]), Dense(d_model, SMALL_NORMAL, name="pooler"), Tanh()]

    top = None if head is None else Serial(head if isinstance(head, Layer) else head(), name="head")
    if top and top.n_in > 3:
        raise ConfigError(f"BERT gives its head pooled, sequence and a mask, but this one takes {top.n_in}.")
    for layer, _ in tree.walk(top) if top else ():
        layer.mode = mode
        if isinstance(layer, BERTMLMHead):
            layer.tie(tokens, d_model, ff_activation, epsilon)

    return Serial(
        Select([0, 1], n_in=3),  # token ids, type ids
        Branch(embeddings, PaddingMask(pad_id)),  # vectors, mask
        [block(f"block_{index}") for index in range(n_layers)],
        Branch(pooler, None),  # pooled, sequence, mask
        None if top and top.n_in == 3 else Select([0, 1], n_in=3),
        top,
    )
