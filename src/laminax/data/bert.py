"""Stages that lay out token ids as BERT reads them (Devlin et al. 2019)."""

from collections.abc import Iterable, Iterator

import numpy as np

from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.data.streams import Example, Mapped, Stage, numbered
from laminax.data.transforms import Map
from laminax.errors import ConfigError, DataError


@configurable
def CreateBertInputs(
    double_sentence: bool = True, labeled: bool = True, cls_id: int = 101, sep_id: int = 102
) -> Stage:
    """Turns (first, [second], [label]) into (ids, type ids, type ids, [label, weight]).

    The ids are `[CLS] first [SEP] second [SEP]`. The third part fills the input that BERT ignores.

    >>> next(CreateBertInputs()([([5, 6], [7], 1)]))[0]
    array([101,   5,   6, 102,   7, 102])
    """
    n_sentences = 2 if double_sentence else 1

    def lay_out(example: Example) -> Example:
        parts = example if isinstance(example, tuple | list) else (example,)
        if len(parts) != n_sentences + labeled or any(np.ndim(part) != 1 for part in parts[:n_sentences]):
            raise DataError(
                f"CreateBertInputs(double_sentence={double_sentence}, labeled={labeled}) needs {n_sentences} "
                f"arrays of ids{' and a label' * labeled}, got shapes {[np.shape(part) for part in parts]}."
            )
        segments = [[cls_id, *parts[0], sep_id], *([*part, sep_id] for part in parts[1:n_sentences])]
        types = np.repeat(np.arange(n_sentences, dtype=np.int32), [len(segment) for segment in segments])
        inputs = np.concatenate(segments), types, types
        return (*inputs, parts[-1], np.int32(1)) if labeled else inputs

    return Map(lay_out)


@configurable
def mask_random_tokens(
    batch: Iterable[Example],
    explicit_vocab_size: int = 30522,
    masking_prob: float = 0.15,
    cls_id: int = 101,
    sep_id: int = 102,
    mask_id: int = 103,
    vocab_start_id: int = 999,
    *,
    seed: int = 0,
) -> Iterator[Example]:
    """Turns a stream of (ids, *rest) into (masked ids, *rest, ids, weights), for masked-word training.

    It chooses `masking_prob` of the tokens other than [CLS], [SEP] and padding, and at least one. Of those
    80% become `mask_id`, 10% a random word and 10% stay. The chosen tokens share a weight of 1.

    >>> next(mask_random_tokens([([101, 2000, 102],)]))[1:]
    (array([ 101, 2000,  102]), array([0., 1., 0.], dtype=float32))
    """
    require_counts("mask_random_tokens", seed=seed, least=0)
    require_counts("mask_random_tokens", explicit_vocab_size=explicit_vocab_size, least=vocab_start_id + 1)
    if not 0 < masking_prob <= 1:
        raise ConfigError(f"mask_random_tokens needs a masking_prob above 0 and up to 1, got {masking_prob}.")

    def mask(pair: tuple[int, Example]) -> Example:
        index, example = pair
        ids, *rest = example if isinstance(example, tuple | list) else (example,)
        ids = np.asarray(ids)
        if ids.ndim != 1:
            raise DataError(f"mask_random_tokens needs one row of ids, got {ids.shape}. Put it before Batch.")
        rng = np.random.default_rng([seed, index])
        words = np.flatnonzero(~np.isin(ids, [0, cls_id, sep_id]))
        chosen = rng.permutation(words)[: max(round(len(words) * masking_prob), 1)]
        fate = rng.random(len(chosen))
        random_words = rng.integers(vocab_start_id, explicit_vocab_size, len(chosen))
        masked, weights = ids.copy(), np.zeros(len(ids), np.float32)
        masked[chosen] = np.select([fate < 0.8, fate < 0.9], [mask_id, random_words], ids[chosen])
        weights[chosen] = 1 / max(len(chosen), 1)
        return masked, *rest, ids, weights

    return Mapped(numbered(batch), mask)
