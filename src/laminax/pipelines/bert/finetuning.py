"""Fine-tuning a pretrained BERT on a file of labelled texts."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from laminax import config
from laminax.arguments import PathLike, require_counts
from laminax.checkpoints import CheckpointStore
from laminax.config import bindings, configurable, parsing
from laminax.data import Inputs
from laminax.data.tables.rows import listed
from laminax.errors import CheckpointError, ConfigError, DataError
from laminax.models import BERTTokenizer, Description, Pretrained
from laminax.models.pretrained.description import as_stored, with_dropout
from laminax.pipelines.bert import recipe
from laminax.pipelines.bert.batches import PackedBatches
from laminax.pipelines.bert.entities import Scheme
from laminax.pipelines.bert.examples import Examples
from laminax.pipelines.bert.labelled import Labelled
from laminax.pipelines.bert.packing import PackedBERT, PackedRunner
from laminax.pipelines.bert.predicting import tags_of
from laminax.pipelines.bert.readers import import_bert
from laminax.pipelines.bert.record import INPUTS_KEY, MODEL_KEY, Record
from laminax.pipelines.bert.scores import Scores, score_classes, score_entities, score_numbers
from laminax.pipelines.bert.texts import Columns, require_pairs
from laminax.pipelines.opening import best_step, is_run
from laminax.pipelines.paths import absolute
from laminax.supervised import runs, trainer_lib
from laminax.supervised.run_folder import RunFolder
from laminax.supervised.trainer_lib import KEY

logger = logging.getLogger("laminax")


@configurable
def finetune(
    model: PathLike,
    train_path: PathLike,
    output_dir: PathLike,
    *,
    eval_path: PathLike | None = None,
    text: str = "text",
    text_pair: str | None = None,
    label: str = "label",
    task: str | None = None,
    epochs: int | None = None,
    batch_size: int = 32,
    learning_rate: float | None = None,
    warmup: float = 0.06,
    max_length: int | None = None,
    dropout: float | None = None,
    held_out: float = 0.1,
    seed: int = 0,
) -> Scores:
    """Trains in `output_dir`, or resumes there, and scores the best checkpoint on the evaluation texts.

    It is a run of `train`, whose bindings, and those of `Loop` and `AdamW`, win over what is chosen here.

    Args:
        model: Anything that `from_pretrained` takes.
        eval_path: Without it, the share `held_out` of the training file is kept for evaluation.
        task: "classification", "regression" or "tagging"; by default the file decides.
        epochs: By default three, or more for a small file.
        learning_rate: The peak, after the share `warmup` of the steps; by default lower for a larger model.
        max_length: Texts are cut to this many tokens, in `predict` too; by default the model's limit.
        dropout: By default the checkpoint's.
    """
    _check_settings(epochs, batch_size, learning_rate, warmup, max_length, dropout, held_out, seed)
    source, run = os.fspath(model), RunFolder(output_dir).path
    record = _resumed(output_dir, source, task)
    train_path, eval_path = absolute(train_path), None if eval_path is None else absolute(eval_path)
    columns = Columns(text, text_pair, label)
    data = (
        _read_resumed(train_path, columns, record, run)
        if record
        else Labelled.read(train_path, columns, task)
    )
    require_pairs(columns, 2, data.task)
    if eval_path is None:
        training, evaluation = data.split(held_out, seed)
    else:
        training, evaluation = data, Labelled.read(eval_path, columns, data.task, data.labels)
    _announce(training, evaluation, is_held_out=eval_path is None)

    if record:
        source, network = record.source, Pretrained(_with_dropout(record.description, dropout), "train")
        tokenizer = BERTTokenizer.from_folder(run)
        network.init_from_file(run, input_signature=network.description.input_signature)
    else:
        network, tokenizer = import_bert(
            source, data.task, labels=data.names or None, mode="train", dropout=dropout, seed=seed
        )
        source = absolute(source) if os.path.exists(os.path.expanduser(source)) else source
        if data.task == "regression":
            recipe.scale_regressor(network, training)
    description = network.description
    require_pairs(columns, description.settings["type_vocab_size"], data.task)
    tokenizer = _limited(tokenizer, max_length, description.max_len)

    epochs = epochs or recipe.usual_epochs(-(-len(training.rows) // batch_size))
    examples, eval_examples = Examples(training, tokenizer), Examples(evaluation, tokenizer)
    batches, eval_batches = recipe.usual_batches(description, examples, eval_examples, batch_size, epochs)
    inputs = Inputs(
        lambda _: batches.epochs(seed, eval_examples.checksum()),
        lambda _: eval_batches.once(),
        tokenizer=tokenizer,
    )
    n_steps = bindings.value(f"{KEY}.steps", epochs * len(batches))
    require_counts("train", steps=n_steps)
    learning_rate = learning_rate or recipe.usual_learning_rate(description)
    logger.info("Training for %s steps, %s to an epoch.", f"{n_steps:,}", f"{len(batches):,}")

    shared = {"batch_size": batch_size, "held_out": held_out, "seed": seed}
    reading = dataclasses.asdict(data.columns) | {"task": data.task, "labels": list(data.labels)}
    schedule = {"epochs": epochs, "learning_rate": learning_rate, "warmup": warmup}
    recorded: dict[str, dict[str, Any]] = {
        MODEL_KEY: {"source": source, "description": as_stored(description)},
        INPUTS_KEY: shared | reading | {"train_path": train_path, "path": eval_path},
        "laminax.pipelines.finetune": shared
        | schedule
        | {"max_length": tokenizer.max_length, "dropout": dropout},
    }
    usual = recipe.training_bindings(description, batches, n_steps, learning_rate, warmup)
    with _bound(recorded, usual | {f"{KEY}.random_seed": seed}):
        trained = PackedBERT(network) if isinstance(batches, PackedBatches) else network
        trainer_lib.train(output_dir, trained, inputs=inputs)
    runs.load(run, network, step=best_step(output_dir))
    return _score(network, eval_examples)


def _check_settings(
    epochs: Any,
    batch_size: Any,
    rate: Any,
    warmup: Any,
    max_length: Any,
    dropout: Any,
    held_out: Any,
    seed: Any,
) -> None:
    require_counts("finetune", batch_size=batch_size)
    require_counts("finetune", seed=seed, least=0)
    for name, count in {"epochs": epochs, "max_length": max_length}.items():
        if count is not None:
            require_counts("finetune", **{name: count})
    above_zero = {"held_out": held_out} | ({} if rate is None else {"learning_rate": rate})
    for name, share in (above_zero | {"warmup": warmup, "dropout": dropout or 0}).items():
        if not isinstance(share, int | float) or not 0 <= share < 1 or (name in above_zero and not share):
            least = "above 0" if name in above_zero else "at least 0"
            raise ConfigError(f"finetune.{name} must be a number {least} and below 1, got {share!r}.")
    if bindings.is_bound("laminax.optimizers.AdamW.learning_rate") and not bindings.is_bound(
        f"{KEY}.lr_schedule_fn"
    ):
        raise ConfigError("The schedule sets AdamW's rate. Use --set finetune.learning_rate=... instead.")
    fixed = [f"{KEY}.{it}" for it in ("model", "inputs", "init_checkpoint", "agent")]
    for key in fixed:
        if bindings.written(key) is not None:
            raise ConfigError(f"finetune chooses train.{key.rpartition('.')[2]} itself. Remove that binding.")


def _read_resumed(path: str, columns: Columns, record: Record, run: PathLike) -> Labelled:
    try:
        return Labelled.read(path, columns, record.description.task, record.labels)
    except DataError as error:
        Labelled.read(path, columns, record.description.task)  # A fault of the file's own is told as it is.
        raise DataError(
            f"{path} has other labels than the run in {run}. Choose another --output-dir."
        ) from error


def _resumed(output_dir: PathLike, source: str, task: str | None) -> Record | None:
    if is_run(source):
        raise CheckpointError(
            f"{source} is a run. To train on from it, first: laminax export {source} --to FOLDER"
        )
    if not CheckpointStore(RunFolder(output_dir).path).steps():
        if (RunFolder(output_dir).path / "config.json").exists():
            raise CheckpointError(f"{output_dir} holds a pretrained model. Give the run a folder of its own.")
        return None
    record = Record.of(output_dir)
    if record.source not in (source, absolute(source)) or task not in (None, record.description.task):
        raise CheckpointError(
            f"{output_dir} fine-tunes {record.source} for {record.description.task}. Ask for the same to "
            "resume it, or choose another --output-dir."
        )
    return record


def _announce(training: Labelled, evaluation: Labelled, is_held_out: bool) -> None:
    labels = f"{len(training.labels)} labels ({listed(training.names)})"
    if training.task == "regression":
        labels = f"labels from {min(training.targets):g} to {max(training.targets):g}"
    logger.info("Task: %s, with %s.", training.task, labels)
    logger.info(
        "Texts: %s to train on, and %s %sto evaluate on.",
        f"{len(training.rows):,}",
        f"{len(evaluation.rows):,}",
        "held out " if is_held_out else "",
    )


def _with_dropout(description: Description, dropout: float | None) -> Description:
    if dropout is None:
        return description
    return dataclasses.replace(
        description, settings=with_dropout(description.settings, dropout), head_dropout=dropout
    )


def _limited(tokenizer: BERTTokenizer, max_length: int | None, n_positions: int) -> BERTTokenizer:
    """The limit goes into the tokenizer's file, where `predict` and an exported model find it."""
    if max_length is None:
        return tokenizer
    if max_length > n_positions:
        raise ConfigError(f"finetune.max_length is {max_length}, but the model has {n_positions} positions.")
    definition = json.loads(tokenizer.definition)
    definition["truncation"]["max_length"] = max_length
    return BERTTokenizer(json.dumps(definition))


@contextlib.contextmanager
def _bound(recorded: dict[str, dict[str, Any]], usual: dict[str, Any]) -> Iterator[None]:
    """Binds what rebuilds the model and reads the files again, and what is `usual` unless the user has."""
    with config.isolated(inherit=True):
        parsing.parse_text(f"{KEY}.model = @{MODEL_KEY}()\n{KEY}.inputs = @{INPUTS_KEY}")
        for name, arguments in recorded.items():
            for argument, value in arguments.items():
                config.bind(f"{name}.{argument}", value)
        for key, value in usual.items():
            if not bindings.is_bound(key):
                config.bind(key, value)
        yield


def _score(network: Pretrained, examples: Examples) -> Scores:
    data, outputs = examples.data, PackedRunner(network)(examples.encodings)
    if data.task == "regression":
        return score_numbers(np.array(data.targets), np.array(outputs))
    if data.task == "classification":
        return score_classes(data.targets, np.argmax(outputs, axis=-1), data.names)
    scheme = Scheme(data.names)
    tags = [tags_of(words, logits, scheme) for words, logits in zip(examples.words, outputs, strict=True)]
    return score_entities(data.targets, tags, data.names)
