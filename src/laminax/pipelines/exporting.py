"""Writing a run's model for other programs to load."""

import os

from laminax.arguments import PathLike
from laminax.errors import CheckpointError, ConfigError
from laminax.layers.base import files
from laminax.models import Pretrained, save_jax_export, save_pretrained
from laminax.models.pretrained.tokenizer import TOKENIZERS
from laminax.pipelines.opening import best_step
from laminax.supervised import runs

FORMATS = ("huggingface", "jax")


def export(run: PathLike, to: PathLike, *, format: str = "huggingface") -> None:
    """Writes the best checkpoint, or the newest if the run ranks none. Nothing that exists is replaced.

    "huggingface" is a folder for `transformers`, from a run that began with a pretrained model. "jax" is
    one `jax.export` file, from any run.
    """
    if format not in FORMATS:
        raise ConfigError(f'--format is one of {", ".join(FORMATS)}; got "{format}".')
    if format == "jax" and os.path.lexists(os.path.expanduser(to)):
        raise CheckpointError(f"{to} exists. Choose a new name for the file, or remove it.")
    model = runs.load(run, step=(step := best_step(run)))
    if format == "jax":
        signature = None if isinstance(model, Pretrained) else files.signature_in(runs.read(run, step))
        save_jax_export(model, to, signature)
    elif isinstance(model, Pretrained):
        save_pretrained(model, TOKENIZERS[model.description.family].from_folder(run), to)
    else:
        raise CheckpointError(
            f"{run} began with no pretrained model, so transformers has no class for it. Use --format jax."
        )
