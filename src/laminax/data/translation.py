"""Batches of sentence pairs from two files of aligned lines."""

import functools
import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from laminax.arguments import PathLike, require_counts
from laminax.config import configurable
from laminax.data.bpe import END_ID, PAD_ID, train_bpe
from laminax.data.feeds import Inputs
from laminax.data.streams import Indexed, Stream
from laminax.data.text_files import open_text
from laminax.errors import ConfigError, DataError

_MAX_SHAPES = 5
_MAX_HELD_OUT = 1000

Paths = Sequence[PathLike]
TextPair = tuple[str, str]
IdPair = tuple[np.ndarray, np.ndarray]
logger = logging.getLogger("laminax")


class ParallelTextInputs(Inputs):
    """`Inputs` that also hold the evaluation sentences as text, long ones included, for BLEU."""

    eval_pairs: list[TextPair]


@configurable
def parallel_text_inputs(
    path: Paths | None = None,
    eval_path: Paths | None = None,
    *,
    vocab_size: int = 6000,
    batch_size: int = 64,
    max_length: int = 128,
    seed: int = 0,
    tokenizer: Any = None,
    encoding: str | None = None,
) -> ParallelTextInputs:
    """Batches of (source, target, weights) from `path`, which is [source file, target file].

    Each line ends in id 1 and is padded with 0. Pairs are grouped into at most five lengths, and rows of
    zero weight fill every batch to `batch_size`. With no `eval_path` a twentieth of the pairs, at most
    1,000, is held out. With no `tokenizer` one vocabulary is learnt from both sides of the training pairs.
    Each file's `encoding` is detected unless given.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = [pathlib.Path(folder, "de"), pathlib.Path(folder, "en")]
    ...     _ = paths[0].write_text("ja\\nja\\n"), paths[1].write_text("yes\\nyes\\n")
    ...     parallel_text_inputs(paths, vocab_size=300).eval_pairs
    [('ja', 'yes')]
    """
    require_counts("parallel_text_inputs", batch_size=batch_size, max_length=max_length)
    require_counts("parallel_text_inputs", seed=seed, least=0)
    pairs = _read_pairs(path, "path", encoding)
    if eval_path is None:
        pairs, eval_pairs = _hold_out(pairs)
    else:
        eval_pairs = _read_pairs(eval_path, "eval_path", encoding)
    if tokenizer is None:
        tokenizer = train_bpe(itertools.chain.from_iterable(pairs), vocab_size)
    train = _encode(pairs, tokenizer, max_length, "training")
    held_out = _encode(eval_pairs, tokenizer, max_length, "evaluation")
    widths = _choose_widths(_lengths(train + held_out), batch_size)
    inputs = ParallelTextInputs(
        lambda n_devices: _batches(train, widths, batch_size, seed),
        lambda n_devices: _batches(held_out, widths, batch_size, None),
        tokenizer=tokenizer,
        has_finite_eval=True,
        paths=[*(path or ()), *(eval_path or ())],
    )
    inputs.eval_pairs = eval_pairs
    return inputs


def _read_pairs(paths: Paths | None, argument: str, encoding: str | None) -> list[TextPair]:
    if not isinstance(paths, list | tuple) or len(paths) != 2:
        raise ConfigError(
            f"parallel_text_inputs needs {argument} to be two files, [source, target], got {paths!r}."
        )
    sources, targets = (_read_lines(path, encoding) for path in paths)
    size = min(len(sources), len(targets))
    if any(sources[size:] + targets[size:]):  # Empty lines at the end of one file misalign nothing.
        raise DataError(
            f"{paths[0]} has {len(sources):,} lines but {paths[1]} has {len(targets):,}. "
            "Each line of one must translate the same line of the other."
        )
    rows = list(zip(sources[:size], targets[:size], strict=True))
    if one_sided := [line for line, pair in enumerate(rows, 1) if any(pair) and not all(pair)]:
        problem = "%s and %s: %d lines are empty in one file only, first line %d."
        logger.warning(f"{problem} Check that they are aligned.", *paths, len(one_sided), one_sided[0])
    if pairs := [pair for pair in rows if any(pair)]:
        return pairs
    raise DataError(f"{paths[0]} and {paths[1]} hold no text.")


def _read_lines(path: PathLike, encoding: str | None) -> list[str]:
    with open_text(os.path.expanduser(path), encoding=encoding) as file:
        return [line.strip() for line in file]


def _hold_out(pairs: list[TextPair]) -> tuple[list[TextPair], list[TextPair]]:
    """Evenly spaced pairs, whatever the seed, so that runs can be compared."""
    if len(pairs) < 2:
        raise DataError("There is only 1 pair of lines, too few to hold out. Add more, or give eval_path.")
    every = max(min(len(pairs), 20), -(-len(pairs) // _MAX_HELD_OUT))
    return [pair for line, pair in enumerate(pairs, 1) if line % every], pairs[every - 1 :: every]


def _encode(pairs: list[TextPair], tokenizer: Any, max_length: int, split: str) -> list[IdPair]:
    def ids(text: str) -> np.ndarray:
        found = tokenizer.encode(text, add_special_tokens=False)
        if PAD_ID in found or END_ID in found:
            raise DataError(
                f"The tokenizer gives id {PAD_ID} or {END_ID} within {text[:60]!r}, but translation keeps "
                "those for padding and a line's end. Use a tokenizer from train_bpe."
            )
        return np.array([*found, END_ID], np.int32)

    encoded = [(ids(source), ids(target)) for source, target in pairs]
    lengths = _lengths(encoded)
    if n_long := int((lengths > max_length).sum()):
        problem = (
            f"{n_long:,} of {len(pairs):,} {split} pairs are longer than max_length ({max_length} tokens; "
            f"the longest has {lengths.max():,})"
        )
        if n_long == len(pairs):
            raise DataError(f"{problem}. Raise max_length.")
        logger.warning("%s and are left out of the batches.", problem)
    return list(itertools.compress(encoded, lengths <= max_length))


def _lengths(pairs: list[IdPair]) -> np.ndarray:
    return np.array([max(len(source), len(target)) for source, target in pairs])


def _choose_widths(lengths: np.ndarray, batch_size: int) -> list[int]:
    """The few padded lengths that leave the fewest cells in an epoch's batches, by dynamic programming."""
    n_within = np.cumsum(np.bincount(lengths)).tolist()
    candidates = np.unique(lengths).tolist()
    shape_cost = int(lengths.sum()) // 50  # A shape means a compile, so it must save 2% of the work.

    @functools.cache
    def cheapest(top: int, n_shapes: int) -> tuple[int, list[int]]:
        def cost(below: int) -> int:
            return shape_cost + -(-(n_within[top] - n_within[below]) // batch_size) * batch_size * top

        options = [(cost(0), [top])]
        for below in candidates[: candidates.index(top)] if n_shapes > 1 else []:
            rest, widths = cheapest(below, n_shapes - 1)
            options.append((rest + cost(below), [*widths, top]))
        return min(options)

    return cheapest(candidates[-1], _MAX_SHAPES)[1]


def _batches(pairs: list[IdPair], widths: list[int], batch_size: int, seed: int | None) -> Stream:
    """Groups pairs by the narrowest width that holds them: one pass or, with a `seed`, shuffled epochs."""
    group = np.searchsorted(widths, _lengths(pairs))

    @functools.lru_cache(maxsize=1)
    def plan(epoch: int) -> list[tuple[int, np.ndarray]]:
        order: Any = np.arange if seed is None else np.random.default_rng([seed, epoch]).permutation
        batches = []
        for index in np.unique(group):
            rows = np.flatnonzero(group == index)
            # Rows are shared out evenly, since a last batch of one or two would give a noisy step.
            parts = np.array_split(rows[order(len(rows))], -(-len(rows) // batch_size))
            batches += [(widths[index], part) for part in parts]
        return [batches[index] for index in order(len(batches))]

    def batch_at(position: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        width, rows = plan(position // n_batches)[position % n_batches]
        sources, targets = np.zeros((2, batch_size, width), np.int32)
        sources[:, 0] = END_ID  # A filler row needs one token to attend to.
        for index, (source, target) in enumerate(pairs[row] for row in rows):
            sources[index, : len(source)], targets[index, : len(target)] = source, target
        return sources, targets, (targets != PAD_ID).astype(np.float32)

    n_batches = len(plan(0))
    return Indexed(batch_at, n_batches if seed is None else None)
