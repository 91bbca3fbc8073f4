"""From a tag for each word to entities, read as the CoNLL shared tasks score them."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laminax.config import configurable
from laminax.layers import Layer, Totals
from laminax.layers.metrics.totals import Metric
from laminax.models import Encoding

Span = tuple[int, int]


class Entity(NamedTuple):
    kind: str
    first: int
    last: int


class Scheme:
    """What a model's tags mean: IOB, IOB2, IOBES or BILOU. An entity may start at `I-`.

    >>> Scheme(["O", "B-LOC", "I-LOC"]).entities([1, 2, 0, 2])
    [Entity(kind='LOC', first=0, last=1), Entity(kind='LOC', first=3, last=3)]

    Tags with no prefix join their like neighbours if there is an "O"; parts of speech do not.
    """

    def __init__(self, tags: Sequence[str]) -> None:
        self.tags = list(tags)
        parts = [_split(tag, "I" if "O" in tags else "S") for tag in [*tags, "O"]]
        self.kinds = [kind for _, kind in parts]
        self.outside = len(tags)  # Stands for no tag at all, as beyond a sentence's ends.
        self.continues = np.array(
            [
                [before in "BI" and after in "IEL" and kind == other for after, other in parts]
                for before, kind in parts
            ]
        )

    def entities(self, tags: Sequence[int]) -> list[Entity]:
        found: list[Entity] = []
        for at, (before, tag) in enumerate(itertools.pairwise([self.outside, *tags])):
            if self.continues[before, tag]:
                found[-1] = found[-1]._replace(last=at)
            elif self.kinds[tag]:
                found.append(Entity(self.kinds[tag], at, at))
        return found

    def carried_on(self, tag: int) -> int | None:
        """The tag that the rest of a word would have as a word of its own, if one tag can say that."""
        if not self.kinds[tag]:
            return tag
        inner = np.flatnonzero(self.continues[tag] & self.continues.diagonal())
        return int(inner[0]) if inner.size else None


def _split(tag: str, usual_prefix: str) -> tuple[str, str]:
    if tag == "O":
        return "O", ""
    if tag[:1] in list("BIESLU") and tag[1:2] == "-" and tag[2:]:
        return tag[0], tag[2:]
    return (tag, "entity") if tag in list("BIES") and usual_prefix == "I" else (usual_prefix, tag)


class Word(NamedTuple):
    span: Span
    tokens: list[int]  # The first token of each part, where the tokenizer cuts it at punctuation.


def words_in(encoding: Encoding, words: Sequence[str] | None = None) -> list[Word]:
    """The words of an aligned text: the tokenizer's, or the `words` that were joined by spaces to make it.

    A given word has no tokens if it was cut off, or holds nothing that the tokenizer keeps.
    """
    found: list[Word] = []
    for token, (word, (start, end)) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True)):
        if word is not None and word == encoding.word_ids[token - 1] and found:
            found[-1] = found[-1]._replace(span=(found[-1].span[0], end))
        elif word is not None:
            found.append(Word((start, end), [token]))
    if words is None:
        return found
    starts = list(itertools.accumulate((len(word) + 1 for word in words), initial=0))
    given = [Word((start, after - 1), []) for start, after in itertools.pairwise(starts)]
    for part in found:
        given[bisect.bisect(starts, part.span[0], hi=len(given)) - 1].tokens.extend(part.tokens)
    return given


@configurable
def EntityFScore(tags: Sequence[str]) -> Layer:
    """F1 of whole entities, from logits, targets and weights. A weight of 1 marks each word's first token.

    >>> logits, targets = jnp.eye(3)[jnp.array([[1, 2, 0, 1]])], jnp.array([[1, 0, 0, 1]])
    >>> float(EntityFScore(["O", "B-LOC", "I-LOC"])((logits, targets, jnp.ones((1, 4)))))
    0.5
    """
    scheme = Scheme(tags)
    kinds = np.unique(["", *scheme.kinds], return_inverse=True)[1][1:]  # 0 is outside.

    def count(logits: jax.Array, targets: jax.Array, weights: jax.Array) -> Totals:
        is_word, at = weights == 1, jnp.arange(weights.shape[1])
        words_first = jnp.argsort(~is_word, axis=1, stable=True)

        def entity_ending_at(tags: jax.Array) -> jax.Array:
            """A number for the kind and the start of the entity that ends at each word; 0 if none does."""
            tags = jnp.take_along_axis(jnp.where(is_word, tags, scheme.outside), words_first, axis=1)
            edged = jnp.pad(tags, [(0, 0), (1, 1)], constant_values=scheme.outside)
            joins, kind = jnp.asarray(scheme.continues)[edged[:, :-1], edged[:, 1:]], jnp.asarray(kinds)[tags]
            first = jax.lax.cummax(jnp.where(joins[:, :-1], 0, at), axis=1)
            return jnp.where((kind > 0) & ~joins[:, 1:], kind * len(at) + first, 0)

        true, predicted = entity_ending_at(targets), entity_ending_at(logits.argmax(axis=-1))
        return Totals(
            2.0 * ((true == predicted) & (true > 0)).sum(), (true > 0).sum() + (predicted > 0).sum()
        )

    return Metric("EntityFScore", count, 3)
