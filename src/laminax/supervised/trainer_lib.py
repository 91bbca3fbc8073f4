"""`train`: a whole run from one call, which is what a gin file configures."""

import contextlib
import functools
import inspect
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import jax

from laminax import shapes
from laminax.arguments import PathLike, require_counts
from laminax.checkpoints import CheckpointStore
from laminax.config import bindings, configurable, parsing, snapshot
from laminax.data import Inputs, batcher
from laminax.data.tokenizer import FILE_NAME, ByteTokenizer, Tokenizer
from laminax.errors import CheckpointError, ConfigError, as_list
from laminax.layers import Layer, WeightedCategoryAccuracy, WeightedCategoryCrossEntropy
from laminax.layers.base import frames, tree
from laminax.layers.base.node import traits_of
from laminax.models.pretrained import source_record
from laminax.optimizers import Adafactor
from laminax.runs.folder import RunFolder
from laminax.runs.record import TRAIN, ImportedTokenizer, RunRecord, bound_data_paths
from laminax.runs.run import Run, checksum
from laminax.supervised import hosts
from laminax.supervised.base_loop import BaseLoop
from laminax.supervised.loop import Loop
from laminax.supervised.lr_schedules import multifactor
from laminax.supervised.tasks import EvalTask, TrainTask
from laminax.supervised.trainer import seed_everything

__all__ = ["train"]

logger = logging.getLogger("laminax")

_MOST_CHANGES = 12
Function = TypeVar("Function", bound=Callable[..., Any])


def _with_earlier_record(train: Function) -> Function:
    """Reads a resumed run's record before gin evaluates `train`'s arguments, which may need it."""

    @functools.wraps(train)
    def call(*args: Any, **kwargs: Any) -> Any:
        output_dir = args[0] if args else kwargs.get("output_dir") or bindings.value(f"{TRAIN}.output_dir")
        if not output_dir or not (run := Run(output_dir)).store.steps():
            with frames.setting(source_record.active, source_record.Imports()):
                return train(*args, **kwargs)
        inputs = None if "inputs" in kwargs or args[3:] else bindings.referent(f"{TRAIN}.inputs")
        takes_path = inputs and "path" in parsing.arguments_of(inputs)
        if takes_path and run.record.data_paths and not bindings.is_bound(f"{inputs}.path"):
            # It might go on with a built-in text.
            raise ConfigError(
                f"{run.path} was trained on {run.record.data_paths[0]}. Give --data again to resume it."
            )
        with run.recalling_imports(models=run.record.model_is_the_import):
            return train(*args, **kwargs)

    return cast(Function, call)


@_with_earlier_record
@configurable
def train(
    output_dir: PathLike,
    model: Any = None,
    loss_fn: Any = WeightedCategoryCrossEntropy,
    inputs: Any = batcher,
    optimizer: Any = Adafactor,
    lr_schedule_fn: Callable[[], Callable[[int], float]] | None = multifactor,
    *,
    steps: int = 1000,
    eval_steps: int | None = 10,
    eval_frequency: int = 100,
    random_seed: int | None = None,
    metrics: Mapping[str, Any] | None = None,
    checkpoint_highest: str | None = None,
    checkpoint_lowest: str | None = None,
    init_checkpoint: str | None = None,
    init_partially: bool = False,
    eval_first_step: bool = True,
    log_frequency: int = 100,
    checkpoint_frequency: int | None = None,
    permanent_checkpoint_frequency: int | None = None,
    callbacks: Sequence[Any] | None = None,
    agent: Callable[..., BaseLoop] | None = None,
    loop_fn: Callable[..., Loop] | None = None,
    resume_from: int | None = None,
) -> Any:
    """Trains until step `steps`, from whatever `output_dir` already holds, and returns the loop.

    The model, loss, inputs, optimizer, schedule and each metric are given either made or as a function
    that makes them. `Loop`'s other settings, such as `Loop.precision`, are bound in gin.

    Args:
        lr_schedule_fn: Makes the schedule; None keeps the optimizer's own learning rate.
        eval_steps: How many batches each evaluation takes; None for one whole pass.
        metrics: Eval metrics by name, beside "loss"; by default "accuracy", for a cross-entropy.
        init_checkpoint: Weights to start a new run from: all must fit, unless `init_partially`.
        eval_first_step: Evaluate and save at step 1 too, so that a fault in either shows at once.
        checkpoint_frequency: By default, `eval_frequency`.
        agent: A reinforcement learner, which brings its own model, data and optimizer.
        loop_fn: Takes the place of `Loop`, as a subclass of it may.
        resume_from: Go on from this step, and set the later checkpoints aside.
    """
    require_counts("train", steps=steps, least=0)
    saves_every = eval_frequency if checkpoint_frequency is None else checkpoint_frequency
    require_counts(
        "train", eval_frequency=eval_frequency, log_frequency=log_frequency, checkpoint_frequency=saves_every
    )
    folder, seed = RunFolder(output_dir), seed_everything(random_seed)
    given_in_python = (
        [] if model is None or bindings.supplies(f"{TRAIN}.model", model) else [f"{TRAIN}.model"]
    )
    settings: dict[str, Any] = {
        "output_dir": output_dir,
        "log_at": log_frequency,
        "eval_at": eval_frequency if eval_first_step else lambda step: step % eval_frequency == 0,
        "checkpoint_at": saves_every if eval_first_step else lambda step: step % saves_every == 0,
        "permanent_checkpoint_at": permanent_checkpoint_frequency,
        "checkpoint_low_metric": checkpoint_lowest,
        "checkpoint_high_metric": checkpoint_highest,
        "random_seed": random_seed,
        "callbacks": callbacks,
        "resume_from": resume_from,
    }
    settings = {name: value for name, value in settings.items() if value is not None}  # Leaves them to gin.

    with folder.locked() if hosts.is_chief() else contextlib.nullcontext():
        old_config = folder.read_text(folder.CONFIG) if CheckpointStore(folder.path).steps() else None
        data = None
        try:
            if agent is not None:
                _refuse_beside_an_agent(model, inputs, optimizer, lr_schedule_fn)
                loop = agent(**settings)
            else:
                layer, data, loss = make_model(model), make_inputs(inputs), instantiate(loss_fn)
                task = _make_task(data, loss, optimizer, lr_schedule_fn)
                if init_checkpoint and old_config is None:
                    signature = shapes.signature(task.sample_batch)
                    layer.rng = seed  # For the weights that the checkpoint does not bring.
                    layer.init_from_file(init_checkpoint, input_signature=signature, partial=init_partially)
                if old_config and isinstance(tokenizer := getattr(data, "tokenizer", None), Tokenizer):
                    _require_same_vocabulary(folder, tokenizer)
                eval_task = make_eval_task(data, loss, metrics, eval_steps)
                loop = (loop_fn or Loop)(layer, task, _eval_model(model), eval_task, **settings)
        except CheckpointError:
            _report_changes(old_config, snapshot.text(given_in_python))
            raise
        old_config = old_config and folder.read_text(folder.CONFIG)  # Going back restores that step's.
        for scope, selector, argument in bindings.unused():
            key = scope if selector == "gin.macro" else f"{selector.rpartition('.')[2]}.{argument}"
            logger.warning("The binding %s has no effect: nothing that this run calls takes it.", key)
        if old_config and steps <= loop.step:
            logger.warning("The run is already at step %d. Raise train.steps to extend it.", loop.step)
        elif hosts.is_chief():
            _describe_run(folder, loop, data, old_config, snapshot.text(given_in_python))
        loop.run_until(steps)
    return loop


def _refuse_beside_an_agent(model: Any, inputs: Any, optimizer: Any, lr_schedule_fn: Any) -> None:
    if (model, inputs, optimizer, lr_schedule_fn) != (None, batcher, Adafactor, multifactor):
        raise ConfigError(
            "An agent brings its own model, data, optimizer and schedule, so train's have no effect. "
            "Bind them on the agent, as in PPO.optimizer."
        )


def instantiate(thing: Any) -> Any:
    """The thing itself, or what it makes if it is a class or a function."""
    return thing() if callable(thing) and not isinstance(thing, Layer) else thing


def make_model(model: Any, mode: str = "train") -> Layer:
    if model is None:
        raise ConfigError("train has no model. Bind one, as in: train.model = @TransformerLM")
    if not isinstance(model, Layer) and callable(model):
        model = model(mode=mode) if "mode" in inspect.signature(model).parameters else model()
    if not isinstance(model, Layer):
        raise ConfigError(f"train.model must be a layer or make one, got {model!r}. In gin, write @Name.")
    if mode == "eval":  # Some layers may have been built without it.
        for layer in tree.layers(model):
            layer._mode = "eval" if layer._mode == "train" else layer._mode
    return model


def _eval_model(model: Any) -> Layer | None:
    """Our models follow a call's mode. A user's may have been shaped by the mode that it was built with."""
    is_users = not isinstance(model, Layer) and not getattr(model, "__module__", "").startswith("laminax.")
    return make_model(model, "eval") if is_users and "mode" in inspect.signature(model).parameters else None


def make_inputs(inputs: Any) -> Inputs:
    if inputs is batcher and bindings.written("laminax.data.batcher.data_streams") is None:
        raise ConfigError("train has no inputs. Bind some, as in: train.inputs = @text_inputs")
    if not hasattr(inputs := instantiate(inputs), "train_stream"):
        raise ConfigError(f"train.inputs must give Inputs, got {type(inputs).__name__}. See make_inputs.")
    return inputs


def _make_task(data: Inputs, loss: Layer, optimizer: Any, lr_schedule_fn: Any) -> TrainTask:
    if lr_schedule_fn is not None and not callable(lr_schedule_fn):
        raise ConfigError(
            f"train.lr_schedule_fn makes a schedule, as @constant does; got {lr_schedule_fn!r}."
        )
    is_schedule = lr_schedule_fn is None or "step" in inspect.signature(lr_schedule_fn).parameters
    schedule = lr_schedule_fn if is_schedule else lr_schedule_fn()
    if schedule:
        warn_of_unused_rate(bindings.referent(f"{TRAIN}.optimizer"), "train")
    return TrainTask(data.train_stream(jax.device_count()), loss, instantiate(optimizer), schedule)


def warn_of_unused_rate(optimizer_name: str | None, owner: str) -> None:
    if optimizer_name and bindings.is_changed(f"{optimizer_name}.learning_rate"):
        logger.warning(
            "The optimizer's learning_rate has no effect, because %s.lr_schedule_fn sets the rate. "
            "Change the schedule, or bind %s.lr_schedule_fn = None.",
            *(owner, owner),
        )


def make_eval_task(
    data: Inputs, loss: Layer, metrics: Mapping[str, Any] | None, n_batches: int | None
) -> EvalTask:
    if metrics is None:
        metrics = {"accuracy": WeightedCategoryAccuracy} if traits_of(loss).is_class_loss else {}
    if not isinstance(metrics, Mapping):
        raise ConfigError('train.metrics gives each metric a name, as in {"accuracy": @Accuracy}.')
    named = {"loss": loss} | {name: instantiate(metric) for name, metric in metrics.items()}
    return EvalTask(
        lambda: data.eval_stream(jax.device_count()), list(named.values()), list(named), n_batches
    )


def _require_same_vocabulary(folder: RunFolder, tokenizer: Tokenizer) -> None:
    saved = folder.read_text(FILE_NAME)
    if saved and json.loads(saved)["model"] != json.loads(tokenizer.definition)["model"]:
        raise CheckpointError(
            f"These inputs have another vocabulary than {folder.path} was trained with. Go back to its data "
            "and settings, or choose another --output-dir."
        )


def _report_changes(old_config: str | None, new_config: str) -> list[str]:
    changes = [
        it
        for it in snapshot.changes(old_config or new_config, new_config)
        if not it.startswith("train.steps:")
    ]
    if changes:
        shown = as_list(changes, _MOST_CHANGES)
        logger.warning("These bindings have changed since the run was saved:%s", shown)
    return changes


def _describe_run(
    folder: RunFolder, loop: Any, data: Inputs | None, old_config: str | None, new_config: str
) -> None:
    """Writes the record, the bindings and the tokenizer. An agent has no `data`."""
    imports = source_record.current()
    record = RunRecord(
        is_agent=data is None,
        data_paths=[path for path in bound_data_paths() if os.path.exists(os.path.expanduser(path))],
        given_in_python=snapshot.unstored(new_config),
        imported_models={name: description for name, description, _ in imports.models},
        imported_tokenizers={
            name: ImportedTokenizer(family, checksum(it)) for name, (family, it) in imports.tokenizers.items()
        },
        model_is_the_import=[model for *_, model in imports.models] == [loop.model],
        fine_tuning=getattr(data, "fine_tuning", None),
    )
    folder.write_text(folder.RECORD, record.to_json())  # First, or config.gin would pass for format 1's.
    kept_as = folder.config_until(loop.step)
    if old_config and _report_changes(old_config, new_config) and folder.read_text(kept_as) is None:
        folder.write_text(kept_as, old_config)
    folder.write_config(new_config)
    tokenizer = getattr(data, "tokenizer", None)
    reads_bytes = tokenizer is None and bindings.referent(f"{TRAIN}.inputs") == "laminax.data.text_inputs"
    folder.write_tokenizer(ByteTokenizer() if reads_bytes else tokenizer)
