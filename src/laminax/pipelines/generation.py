"""Continuing a text with a trained run or a pretrained model."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

from laminax.arguments import PathLike, require_counts
from laminax.data import ByteTokenizer
from laminax.data.tokenizer import FILE_NAME
from laminax.errors import CheckpointError, ConfigError, DataError
from laminax.layers import Fn, Layer, Serial
from laminax.layers.base import loading
from laminax.layers.base.node import POSITIONWISE
from laminax.models import from_pretrained
from laminax.runs.run import Run
from laminax.supervised import runs
from laminax.supervised.decoding import autoregressive_sample_stream, defaults
from laminax.supervised.decoding.traits import ModelTraits

logger = logging.getLogger("laminax")
_MAX_TOKENS = defaults.DefaultInt(200)


@dataclasses.dataclass(frozen=True)
class TextModel:
    """A model that writes text, with its tokenizer."""

    name: str
    model: Layer
    tokenizer: Any
    eos_id: int | None = None
    context: int | None = None  # How many positions a run was trained on.

    @classmethod
    def open(cls, run_or_model: PathLike, *, step: int | str | None = None) -> Self:
        """Loads a run, at `step` or else its best or newest checkpoint, or a pretrained model."""
        name = os.fspath(run_or_model)
        if step is not None or Run.is_at(name):
            return cls._from_run(Run.open(name), step)
        try:
            model, tokenizer = from_pretrained(name)
        except CheckpointError as error:
            raise CheckpointError(
                f'"{name}" is not a run folder, and did not load as a model. {error}'
            ) from error
        if model.family.is_encoder:
            raise ConfigError(f"{name} is a {model.description.family} model, which does not generate text.")
        return cls(name, _without_spare_ids(model, tokenizer), tokenizer, _first_end_id(model))

    @classmethod
    def _from_run(cls, run: Run, step: int | str | None) -> Self:
        name, checkpoint = run.name, run.read(run.best_step() if step is None else step)
        model, signature = runs.load_checkpoint(run, checkpoint), loading.signature_in(checkpoint)
        tokens = signature[-1] if isinstance(signature, tuple | list) else signature
        if model.n_in > 2 or len(getattr(tokens, "shape", ())) != 2 or tokens.dtype.kind not in "iu":
            raise ConfigError(f"{name} was not trained to predict tokens, so it does not generate text.")
        tokenizer = run.tokenizer() or ByteTokenizer()
        n_ids = ModelTraits.of(model).target_vocab_size
        if isinstance(tokenizer, ByteTokenizer) and 512 < n_ids < 2**31:  # Some spare ids are usual.
            raise ConfigError(
                f"{name} has {n_ids:,} token ids, so it does not read bytes, and it has no {FILE_NAME}. "
                "Put one in the folder, or decode with autoregressive_sample and your own vocabulary."
            )
        return cls(
            name, _without_spare_ids(model, tokenizer), tokenizer, _first_end_id(model), tokens.shape[1]
        )

    @property
    def translates(self) -> bool:
        """Whether it reads a source, and so is for `translate` and not for `generate`."""
        return self.model.n_in == 2

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """The text's ids, by default with none added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"{text!r:.60} is not valid Unicode, at character {error.start + 1}.") from None
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)


def generate(
    run_or_model: TextModel | PathLike,
    prompt: str = "",
    *,
    max_tokens: int = _MAX_TOKENS,
    temperature: float = defaults.TEMPERATURE,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
) -> Iterator[str]:
    """The text that follows `prompt`, in pieces as it is drawn, each of whole characters.

    A pretrained model refuses to pass its last position. A run goes on for any number of tokens, seeing no
    more of the text than it saw at once in training. It stops early at an end-of-text token. The
    generation settings of a checkpoint decide whatever you leave out.
    """
    require_counts("Decoding", max_tokens=max_tokens)
    writer = run_or_model if isinstance(run_or_model, TextModel) else TextModel.open(run_or_model)
    if writer.translates:
        raise ConfigError(f"{writer.name} translates, so it cannot continue a text.")
    traits = ModelTraits.of(writer.model)
    # A checkpoint's tokenizer may put a start token in front, which in a model that shifts is there already.
    ids = writer.encode(prompt, add_special_tokens=bool(traits.generation) and not traits.shifts)
    declared = traits.end_ids or ()
    end_ids = declared if writer.eos_id in (None, *declared) else (writer.eos_id,)
    if writer.context and len(ids) >= writer.context:
        message = "The prompt has %d tokens and the run was trained on %d at a time, so only its end is read."
        logger.warning(message, len(ids), writer.context)
    steps = autoregressive_sample_stream(
        writer.model,
        [ids],
        temperature=temperature,
        start_id=defaults.START_ID if traits.generation else writer.eos_id or 0,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        max_length=max_tokens,
        window=writer.context,
    )
    drawn = itertools.takewhile(lambda id_: id_ not in end_ids, (int(step[0]) for step in steps))
    # The prompt is decoded too, since a token's spacing can depend on the one before it.
    pieces = writer.tokenizer.decode_stream(itertools.chain(ids, drawn))
    return _skipping(len(writer.tokenizer.decode(ids)), pieces)


def _first_end_id(model: Layer) -> int | None:
    """A model that declares no end, but starts each text with an id of its own, ends texts with that too."""
    traits = ModelTraits.of(model)
    return traits.end_ids[0] if traits.end_ids else traits.start_id or None


def _skipping(n_characters: int, pieces: Iterable[str]) -> Iterator[str]:
    for piece in pieces:
        if rest := piece[n_characters:]:
            yield rest
        n_characters = max(n_characters - len(piece), 0)


def _without_spare_ids(model: Layer, tokenizer: Any) -> Layer:
    """The model, without the logits of any spare ids for which the tokenizer has no text."""
    n_ids = tokenizer.vocab_size
    if ModelTraits.of(model).target_vocab_size <= n_ids:
        return model
    return Serial(model, Fn("KnownIds", lambda logits: logits[..., :n_ids], traits=POSITIONWISE))
