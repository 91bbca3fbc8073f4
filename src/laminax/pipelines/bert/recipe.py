"""The settings that suit a model of any size, as the bindings of an ordinary training run."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from laminax.config import bindings, configurable
from laminax.layers import Layer, Totals, WeightedCategoryAccuracy, WeightedCategoryCrossEntropy
from laminax.layers.base import tree
from laminax.layers.metrics.totals import Metric, weighted
from laminax.models import Description, Pretrained
from laminax.optimizers import AdamW
from laminax.pipelines.bert.batches import Batches, PackedBatches, PaddedBatches
from laminax.pipelines.bert.entities import EntityFScore
from laminax.pipelines.bert.examples import Examples
from laminax.pipelines.bert.labelled import Labelled
from laminax.supervised.lr_schedules import warmup_and_linear_decay
from laminax.supervised.trainer_lib import KEY

_ADAMW, _SCHEDULE = "laminax.optimizers.AdamW", "laminax.supervised.lr_schedules.warmup_and_linear_decay"
_N_PARTS = "laminax.supervised.training.Loop.n_microbatches"
_LONGEST_PACKED = 256  # Beyond it, attention over whole rows costs more than padding does.
_REGRESSOR = "head/regressor"
_ACTIVATIONS_AT_ONCE = 4096 * 768 * 12  # 4,096 tokens of BERT-Base, whose gradient takes about 4 GB.


def usual_learning_rate(description: Description) -> float:
    """3e-4 for two layers of width 128, and 3.5e-5 for BERT-Base. Tagging takes twice as much."""
    most = 6e-4 if description.task == "tagging" else 3e-4
    return float(f"{most * min(256 / _size(description), 1) ** 0.6:.2g}")


def usual_epochs(n_batches: int) -> int:
    """Three, or up to twenty on a file so small that three would be under 200 steps."""
    return min(max(3, math.ceil(200 / n_batches)), 20)


def usual_batches(
    description: Description, training: Examples, evaluation: Examples, batch_size: int, epochs: int
) -> tuple[Batches, Batches]:
    """Packed if that is quicker and the texts are short. Only padded batches can be split into parts."""
    # About as many tokens as a CPU trains on while it compiles for one more shape.
    tokens_a_shape = 5e9 / description.settings["d_model"] ** 2 / epochs
    padded, packed = PaddedBatches(training, batch_size, tokens_a_shape), PackedBatches(training, batch_size)
    n_parts = bindings.value(_N_PARTS, _n_parts(description, packed)) * jax.device_count()
    is_quicker = packed.n_tokens < padded.n_tokens + (len(padded.shapes) - 1) * tokens_a_shape
    if n_parts == 1 and is_quicker and training.sizes.max() <= _LONGEST_PACKED:
        return packed, PackedBatches(evaluation, batch_size)
    return padded, PaddedBatches(evaluation, batch_size, tokens_a_shape)


def _n_parts(description: Description, batches: Batches) -> int:
    return math.ceil(max(map(math.prod, batches.shapes)) * _size(description) / _ACTIVATIONS_AT_ONCE)


def _size(description: Description) -> int:
    return description.settings["d_model"] * description.settings["n_layers"]


def training_bindings(
    description: Description, batches: Batches, n_steps: int, learning_rate: float, warmup: float
) -> dict[str, Any]:
    return {
        f"{KEY}.steps": n_steps,
        f"{KEY}.loss_fn": WeightedCategoryCrossEntropy,
        f"{KEY}.optimizer": AdamW,
        f"{KEY}.lr_schedule_fn": warmup_and_linear_decay,
        f"{KEY}.eval_steps": None,
        f"{KEY}.eval_frequency": len(batches),
        f"{KEY}.eval_first_step": False,
        f"{KEY}.checkpoint_frequency": min(len(batches), 500),
        f"{_ADAMW}.clip_grad_norm": 1.0,
        f"{_ADAMW}.no_decay": ["bias", "*norm", "head"],
        f"{_SCHEDULE}.n_steps": max(n_steps, 1),
        f"{_SCHEDULE}.n_warmup_steps": int(warmup * n_steps),
        f"{_SCHEDULE}.max_value": learning_rate,
        _N_PARTS: _n_parts(description, batches),
        "laminax.supervised.training.Loop.n_checkpoints_to_keep": 2,
    } | _task_bindings(batches.examples.data)


def _task_bindings(data: Labelled) -> dict[str, Any]:
    if data.task != "regression":
        name, metric = (
            ("f1", EntityFScore) if data.task == "tagging" else ("accuracy", WeightedCategoryAccuracy)
        )
        tags = {"laminax.pipelines.EntityFScore.tags": data.names} if data.task == "tagging" else {}
        return tags | {
            f"{KEY}.metrics": {name: metric, "merit": Merit},
            f"{KEY}.checkpoint_highest": "merit",
            "laminax.pipelines.Merit.metric": metric,
        }
    return {
        f"{KEY}.loss_fn": RelativeSquaredError,
        f"{KEY}.checkpoint_lowest": "loss",
        "laminax.pipelines.RelativeSquaredError.spread": _spread(data),
        f"{_ADAMW}.lr_multipliers": {_REGRESSOR: _spread(data)},
    }


@configurable
def Merit(metric: Callable[[], Layer] = WeightedCategoryAccuracy) -> Layer:
    """A metric less a ten-thousandth of the cross-entropy, which so breaks its ties.

    On a few texts, a model that has barely begun to learn is often as accurate as a finished one.

    >>> round(float(Merit()((jnp.array([[0.1, 0.0]]), jnp.array([0]), jnp.ones(1)))), 6)
    0.999936
    """
    parts: list[Any] = [metric(), WeightedCategoryCrossEntropy()]

    def count(*inputs: jax.Array) -> Totals:
        return Totals(*(part.count(*inputs) for part in parts))

    def finish(totals: Totals) -> Any:
        score, loss = parts[0].finish(totals.sum), parts[1].finish(totals.weight)
        if not isinstance(totals.weight.sum, jax.Array):
            # An evaluation's totals are NumPy's. Near 1, float32 would tie losses that are 0.0006 apart.
            score, loss = float(score), float(loss)
        return score - 1e-4 * loss

    return Metric("Merit", count, 3, finish=finish)


@configurable
def RelativeSquaredError(spread: float = 1.0) -> Layer:
    """The weighted mean of `((output - target) / spread)²`: 1 for guessing the mean, whatever the unit.

    >>> float(RelativeSquaredError(100.0)((jnp.array([500.0]), jnp.array([300.0]), jnp.ones(1))))
    4.0
    """

    def count(outputs: jax.Array, targets: jax.Array, weights: jax.Array) -> Totals:
        return weighted(jnp.square((outputs - targets) / spread), weights)

    return Metric("RelativeSquaredError", count, 3)


def scale_regressor(model: Pretrained, data: Labelled) -> None:
    """Starts a new head at the labels' mean and spread.

    With its learning rate scaled alike it learns as on standardised labels, yet predicts in the user's unit.
    """
    kernel, bias = (np.asarray(model.named_weights()[f"{_REGRESSOR}/{it}"]) for it in ("kernel", "bias"))
    if abs(bias.item()) < 1e-5:  # A head that has been trained keeps its scale.
        scaled = {"kernel": kernel * _spread(data), "bias": np.full_like(bias, np.mean(data.targets))}
        tree.assign(
            model, "weights", {f"{_REGRESSOR}/{name}": jax.device_put(it) for name, it in scaled.items()}
        )


def _spread(data: Labelled) -> float:
    return float(f"{np.std(data.targets):.3g}") or 1.0
