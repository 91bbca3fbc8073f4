"""Writing a run's model for other programs to load."""

import os
from pathlib import Path

from laminax.arguments import PathLike
from laminax.errors import CheckpointError, ConfigError
from laminax.layers.base import files
from laminax.models.pretrained import (
    BERTTokenizer,
    GPT2Tokenizer,
    Pretrained,
    save_jax_export,
    save_pretrained,
)
from laminax.pipelines.bert.opening import best_step
from laminax.supervised import runs

__all__ = ["export"]

FORMATS = ("huggingface", "jax")


def export(run: PathLike, to: PathLike, format: str = "huggingface") -> None:
    """Writes the best checkpoint, or the newest if the run ranks none. Nothing that exists is replaced.

    "huggingface" is a folder for `transformers`, from a run that began with a pretrained model. "jax" is
    one `jax.export` file, from any run.
    """
    if format not in FORMATS:
        raise ConfigError(f'--format is one of {", ".join(FORMATS)}; got "{format}".')
    if format == "jax" and os.path.lexists(to):
        raise CheckpointError(f"{to} exists. Choose a new name for the file, or remove it.")
    model = runs.load(run, step=(step := best_step(run)))
    if format == "jax":
        signature = None if isinstance(model, Pretrained) else files.signature_in(runs.read(run, step))
        save_jax_export(model, to, signature)
    elif isinstance(model, Pretrained):
        kind = BERTTokenizer if model.description.family == "bert" else GPT2Tokenizer
        save_pretrained(model, kind.from_folder(Path(run).expanduser()), to)
    else:
        raise CheckpointError(
            f"{run} began with no pretrained model, so transformers has no class for it. Use --format jax."
        )
