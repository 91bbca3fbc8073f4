"""What a fine-tuning run keeps in its `config.gin`, by which its model is built and its files are read."""

import dataclasses
from typing import Any, Self

from laminax.arguments import PathLike
from laminax.config import bindings, configurable
from laminax.errors import CheckpointError
from laminax.models import Description, Pretrained
from laminax.models.pretrained.description import from_stored
from laminax.pipelines.bert.texts import Columns
from laminax.supervised import runs
from laminax.supervised.run_folder import RunFolder

MODEL_KEY, INPUTS_KEY = "laminax.pipelines.fine_tuned_model", "laminax.pipelines.labelled_inputs"


@configurable
def fine_tuned_model(source: str, description: dict[str, Any], mode: str = "eval") -> Pretrained:
    """A fine-tuning run's model, without weights. It needs nothing from `source`, where the run began."""
    return Pretrained(from_stored(description), mode)


@dataclasses.dataclass(frozen=True)
class Record:
    """What `finetune` left in a run's config."""

    source: str
    description: Description
    columns: Columns
    labels: tuple[Any, ...]

    @classmethod
    def of(cls, run: PathLike) -> Self:
        if RunFolder(run).read_text(RunFolder.CONFIG) is not None:
            with runs.configured(run):
                if description := bindings.value(f"{MODEL_KEY}.description"):
                    text, pair, labels = (
                        bindings.value(f"{INPUTS_KEY}.{it}") for it in ("text", "text_pair", "labels")
                    )
                    source = bindings.value(f"{MODEL_KEY}.source")
                    return cls(source, from_stored(description), Columns(text, pair), tuple(labels or ()))
        raise CheckpointError(f"{run} holds a run that laminax finetune did not make. Give another folder.")
