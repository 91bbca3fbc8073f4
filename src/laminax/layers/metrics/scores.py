"""Measures of how often a model is right."""

from collections.abc import Callable

import jax

from laminax.config import configurable
from laminax.layers.base import Layer
from laminax.layers.combinators import Serial
from laminax.layers.core import one_hot
from laminax.layers.metrics.losses import checked_labels
from laminax.layers.metrics.totals import Metric, Totals, mean_of, shaped_like, weighted


def _count_right(predictions: jax.Array, targets: jax.Array, weights: jax.Array | None = None) -> Totals:
    return weighted(predictions == shaped_like(targets, predictions, "targets"), weights)


def _count_right_rows(predictions: jax.Array, targets: jax.Array, weights: jax.Array) -> Totals:
    counts = shaped_like(weights, predictions, "weights", may_broadcast=True) != 0
    is_wrong = counts & (predictions != shaped_like(targets, predictions, "targets"))
    positions = tuple(range(1, predictions.ndim))
    return weighted(~is_wrong.any(positions), counts.any(positions))


def _classified(name: str, classifier: Layer | None, count: Callable[..., Totals], n_in: int) -> Layer:
    if classifier is not None:
        return Serial(classifier, Metric(name, count, n_in), name=name, sublayers_to_print=[])
    return Metric(name, lambda logits, *rest: count(logits.argmax(axis=-1), *rest), n_in)


@configurable
def Accuracy(classifier: Layer | None = None) -> Layer:
    """The weighted share of right predictions. `classifier`, by default `ArgMax`, makes them."""
    return _classified("Accuracy", classifier, _count_right, 3)


@configurable
def CategoryAccuracy() -> Layer:
    """The share of targets that have the largest logit, with no weights.

    >>> import jax.numpy as jnp
    >>> float(CategoryAccuracy()((jnp.array([[1.0, 2.0], [1.0, 2.0]]), jnp.array([1, 0]))))
    0.5
    """
    return _classified("CategoryAccuracy", None, _count_right, 2)


@configurable
def WeightedCategoryAccuracy() -> Layer:
    """The weighted share of targets that have the largest logit."""
    return _classified("WeightedCategoryAccuracy", None, _count_right, 3)


@configurable
def SequenceAccuracy(classifier: Layer | None = None) -> Layer:
    """The share of sequences that are right at every position with weight. Rows of padding do not count."""
    return _classified("SequenceAccuracy", classifier, _count_right_rows, 3)


@configurable
def MaskedSequenceAccuracy() -> Layer:
    """`SequenceAccuracy` of the largest logits."""
    return _classified("MaskedSequenceAccuracy", None, _count_right_rows, 3)


def _f_score(name: str, beta: float, first_class: int, by_support: bool) -> Layer:
    def count(logits: jax.Array, targets: jax.Array) -> Totals:
        true, predicted = (
            one_hot(labels.reshape(-1), logits.shape[-1])[:, first_class:]
            for labels in (checked_labels(logits, targets), logits.argmax(axis=-1))
        )
        return Totals((true * predicted).sum(axis=0), (true.sum(axis=0), predicted.sum(axis=0)))

    def finish(totals: Totals) -> jax.Array:
        n_true, n_predicted = totals.weight
        scores = mean_of(Totals((1 + beta**2) * totals.sum, beta**2 * n_true + n_predicted))
        return mean_of(weighted(scores, n_true if by_support else None))

    return Metric(name, count, 2, finish=finish)


@configurable
def MacroAveragedFScore(beta: float = 1.0, initial_category_index: int = 0) -> Layer:
    """The plain mean of the F-scores of the classes from `initial_category_index` on, with no weights."""
    return _f_score("MacroAveragedFScore", beta, initial_category_index, by_support=False)


@configurable
def WeightedFScore(beta: float = 1.0, initial_category_index: int = 0) -> Layer:
    """Like `MacroAveragedFScore`, but each class counts by how many targets it has."""
    return _f_score("WeightedFScore", beta, initial_category_index, by_support=True)
