"""What an imported model is, as plain data from which it can be built again."""

import dataclasses
import json
from typing import Any

import numpy as np

from laminax.errors import CheckpointError, ConfigError, did_you_mean
from laminax.files import failing_as
from laminax.layers import Layer, Serial
from laminax.models import bert_heads
from laminax.models.bert import Head
from laminax.models.pretrained.families import FAMILIES
from laminax.models.pretrained.family import ACTIVATIONS
from laminax.shapes import ShapeDtype
from laminax.trees import Tree

FORMAT_VERSION = 1
CUSTOM = "custom"  # The task of a model whose head was given as a layer.
LABELLED_TASKS = ("classification", "tagging")
_NOT_ONE = "This is not the description of a model"


def require_task(family: str, task: str) -> None:
    if task not in (tasks := FAMILIES[family].tasks):
        raise ConfigError(
            f'The head of a {family} model is one of {", ".join(tasks)}; got "{task}".'
            + did_you_mean(task, tasks)
        )


@dataclasses.dataclass(frozen=True)
class Description:
    """An architecture and its task, without the weights.

    >>> description = Description("bert", {"n_layers": 1}, "classification", ("no", "yes"))
    >>> Description.from_json(description.to_json()) == description
    True
    """

    family: str  # "bert" or "gpt2".
    settings: dict[str, Any]  # Arguments of `BERT` or `GPT2`, with the activation by name.
    task: str  # As `from_pretrained` lists them.
    labels: tuple[str, ...] = ()  # The name of each class, in the order of the logits.
    _: dataclasses.KW_ONLY
    pooling: str | None = None  # As `BERTEmbeddingHead` takes it; None if the checkpoint names none.
    normalize: bool = False
    head_dropout: float = 0.1

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise ConfigError(f'A model family is one of {", ".join(FAMILIES)}; got "{self.family}".')
        if (self.family, self.task) != ("bert", CUSTOM):
            require_task(self.family, self.task)
        if self.task in LABELLED_TASKS and len(self.labels) < 2:
            raise ConfigError(
                f"A {self.task} head needs labels, the names of two or more classes; got {list(self.labels)}."
            )
        if self.labels and self.task not in LABELLED_TASKS:
            raise ConfigError(
                f'labels are for {" and ".join(LABELLED_TASKS)}, but the head is "{self.task}".'
            )

    @property
    def max_len(self) -> int:
        """How many positions the model has."""
        return self.settings["max_len"]

    @property
    def input_signature(self) -> Tree:
        """That of one text of one token, which is enough to lay out the weights."""
        ids = ShapeDtype((1, 1), np.int32)
        return (ids, ids, ShapeDtype((1,), np.int32)) if self.family == "bert" else ids

    def to_json(self) -> str:
        """An object with `format_version` and each field."""
        return json.dumps(as_stored(self), indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "Description":
        """Reads what `to_json` wrote."""
        with failing_as(CheckpointError, _NOT_ONE):
            return from_stored(json.loads(text))


def as_stored(description: Description) -> dict[str, Any]:
    """Plain values, which JSON and gin can both spell."""
    fields = dataclasses.asdict(description) | {"labels": list(description.labels)}
    return {"format_version": FORMAT_VERSION} | fields


def from_stored(stored: Any) -> Description:
    with failing_as(CheckpointError, _NOT_ONE):
        fields: dict[str, Any] = {**stored}
        if (version := fields.pop("format_version", 1)) > FORMAT_VERSION:
            raise CheckpointError(
                f"The model's description has format version {version}, and this laminax reads up to version "
                f"{FORMAT_VERSION}. Upgrade laminax to open it."
            )
        fields["labels"] = tuple(fields.get("labels", ()))
        return Description(**fields)


def with_dropout(settings: dict[str, Any], dropout: float | None) -> dict[str, Any]:
    """The settings with every rate at `dropout`, or as they are if that is None."""
    return settings | {name: dropout for name in settings if name.endswith("dropout") and dropout is not None}


class Pretrained(Serial):
    """The model that a `Description` describes, which it keeps as `description`. It has no weights yet.

    >>> settings = {"d_model": 8, "n_heads": 2, "d_ff": 16, "n_layers": 1}
    >>> model = Pretrained(Description("bert", settings, "regression"))
    >>> model.output_signature(model.description.input_signature)
    ShapeDtype((1,), float32)

    Only the "custom" task needs `head`: the layer that `from_pretrained` was given.
    """

    def __init__(self, description: Description, mode: str = "eval", *, head: Head | None = None) -> None:
        settings: dict[str, Any] = description.settings | {"mode": mode, "init_checkpoint": None}
        if "ff_activation" in settings:
            settings["ff_activation"] = ACTIVATIONS[settings["ff_activation"]]
        if description.family == "bert":
            settings["head"] = _head(description) if head is None else head
        else:
            settings.setdefault("shift", False)  # Whatever gin binds, the description decides.
        super().__init__(FAMILIES[description.family].build(**settings).sublayers)
        self.description, self.mode = description, mode


def _head(description: Description) -> Layer | None:
    match description.task:
        case "classification":
            return bert_heads.BERTClassifierHead(len(description.labels), dropout=description.head_dropout)
        case "regression":
            return bert_heads.BERTRegressionHead(dropout=description.head_dropout)
        case "tagging":
            return bert_heads.BERTTaggingHead(len(description.labels), dropout=description.head_dropout)
        case "embedding":
            return bert_heads.BERTEmbeddingHead(
                description.pooling or "mean", normalize=description.normalize
            )
        case "masked_lm":
            return bert_heads.BERTMLMHead()
        case "pretraining":
            return bert_heads.BERTPretrainingHead(2)
        case "encoder":
            return None
    raise ConfigError("This model's head was given as a layer, so building it again needs that head.")
