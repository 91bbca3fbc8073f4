"""Added losses, logged values, the step, and batches of any structure."""

import collections
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laminax import layers as tl
from laminax import optimizers
from laminax.errors import LayerError
from laminax.supervised import EvalTask, Loop, TrainTask
from tests.processes import output_of, started

X = np.arange(1, 17, dtype=np.float32).reshape(8, 2) / 10
WEIGHTS = np.float32([[1, 1], [1, 0], [0, 0], [1, 1], [1, 0], [1, 1], [0, 0], [1, 1]])


class Penalized(tl.Layer):
    """`w * x`, which adds `step * mean((w * x)²)` to the loss."""

    def init_weights_and_state(self, _):
        self.weights = np.float32(2)

    def forward(self, x):
        tl.add_loss("penalty", tl.current_step() * jnp.mean((self.weights * x) ** 2))
        tl.log_value("input", x)
        return self.weights * x


def by_hand(n_calls):
    """The weight after two steps of 0.1 on the weighted mean of (w x)², and the second step's penalty."""
    w, main, penalty = 2.0, (WEIGHTS * X**2).sum() / WEIGHTS.sum(), n_calls * np.mean(X**2)
    w -= 0.1 * 2 * w * (main + penalty)
    return {
        "loss": w * w * (main + 2 * penalty),
        "penalty": 2 * w * w * penalty,
        "input": X.mean(),
    }, w - 0.2 * w * (main + 2 * penalty)


def in_cond(layer):
    other = tl.Fn("Other", lambda x: tl.add_loss("penalty", 100.0) or tl.log_value("input", 100.0) or x)
    return tl.Serial(tl.Dup(), tl.Cond(tl.Fn("Positive", lambda x: x.sum() > 0), layer, other))


WRAPPERS = {
    "plain": lambda it: it,
    "Remat": tl.Remat,
    "Cond": in_cond,
    "Chunk": lambda it: tl.Chunk(it, 3),
    "Scan": lambda it: tl.Scan(it, axis=1, n_carry=0),
    "all": lambda it: tl.Remat(tl.Scan(in_cond(it), axis=1, n_carry=0, remat=True)),
}


def trained(wrapper, **settings):
    model, batches = WRAPPERS[wrapper](Penalized()), [(X, 0 * X, WEIGHTS)] * 2
    task = TrainTask(batches, tl.L2Loss(), optimizers.SGD(0.1))
    loop = Loop(model, task, log_at=1, progress=False, **settings)
    loop.run(2)
    logged = {
        name: loop.history.get("train", f"training/{name}")[-1][1] for name in ("loss", "penalty", "input")
    }
    return loop, logged, float(jax.tree.leaves(model.weights)[0])


@pytest.mark.parametrize("n_microbatches", [1, 3])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_added_loss_is_trained_on_and_logged(wrapper, n_microbatches):
    loop, logged, weight = trained(wrapper, n_microbatches=n_microbatches)
    expected, expected_weight = by_hand(n_calls=2 if wrapper in ("Scan", "all") else 1)
    assert logged == pytest.approx(expected, rel=1e-4)
    assert weight == pytest.approx(expected_weight, rel=1e-4)
    assert loop._compiled[0]._cache_size() == 1


def test_several_devices_give_the_same():
    with started("tests.supervised.test_side_outputs", n_devices=4) as process:
        logged, weight = json.loads(output_of(process).splitlines()[-1])
    assert (logged, weight) == tuple(pytest.approx(it, rel=1e-4) for it in by_hand(n_calls=2))


def test_an_evaluation_reports_them_beside_its_own_metrics():
    evaluation = EvalTask(
        [(X[:3], 0 * X[:3], 1 + 0 * X[:3]), (X[3:], 0 * X[3:], 1 + 0 * X[3:])],
        tl.L2Loss(),
        n_eval_batches=None,
    )
    loop, _, w = trained("plain", eval_tasks=evaluation)
    error = np.mean((w * X) ** 2)
    assert loop.run_evals() == pytest.approx(
        {"L2Loss": error, "penalty": 2 * error, "input": X.mean()}, rel=1e-4
    )


class OwnScan(tl.Layer):
    def forward(self, x):
        return jax.lax.map(lambda row: tl.add_loss("penalty", row.sum()) or row, x)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda: [tl.Dense(2), OwnScan()], "inside a JAX transform"),
        (
            lambda: [tl.Dup(), tl.ReversibleSerial(tl.ReversibleHalfResidual(Penalized())), tl.Add()],
            "keep_activations",
        ),
        (lambda: tl.Fn("Rows", lambda x: tl.add_loss("rows", x) or x), "one number"),
        (lambda: tl.Fn("Taken", lambda x: tl.log_value("loss", x) or x), "other than step, split, loss"),
    ],
)
def test_a_loss_that_would_be_lost_is_refused(layers, message):
    with pytest.raises(LayerError, match=message):
        Loop(tl.Serial(layers()), TrainTask([(X, X, WEIGHTS)], tl.L2Loss(), optimizers.SGD(0.1))).run(1)


def test_a_bad_id_is_an_error_inside_cond_and_a_reversible_stack():
    embed = [tl.Fn("Ids", lambda x: (10 * x[:, 0]).astype(int)), tl.Embedding(5, 2)]
    reversible = [tl.Dup(), tl.ReversibleSerial(tl.ReversibleHalfResidual(embed)), tl.Add()]
    for layers in reversible, in_cond(tl.Serial(embed)):
        with pytest.raises(LayerError, match="token id 15"):
            Loop(tl.Serial(layers), TrainTask([(X, X, WEIGHTS)], tl.L2Loss(), optimizers.SGD(0.1)))


Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    left: np.ndarray
    right: np.ndarray


@pytest.mark.parametrize("n_microbatches", [1, 2])
@pytest.mark.parametrize(
    "features",
    [
        (X, X),
        [X, X[:, :1]],
        Pair(X, X),
        Record(X, X),
        {"a": (X, None), "b": {"c": [X, X], "scale": np.float32(2)}},
    ],
    ids=["tuple", "list", "named tuple", "dataclass", "nested"],
)
def test_a_batch_reaches_the_model_with_its_structure(features, n_microbatches, tmp_path):
    seen = []
    first = tl.PureLayer(lambda it: seen.append(jax.tree.structure(it)) or jax.tree.leaves(it)[0])
    model = tl.Serial(tl.Remat(tl.Serial(first, tl.Dense(2))))
    task = TrainTask([(features, X, WEIGHTS)] * 2, tl.L2Loss(), optimizers.SGD(0.1))
    Loop(model, task, output_dir=tmp_path, n_microbatches=n_microbatches, progress=False).run(2)
    assert set(seen) == {jax.tree.structure(features)}


def test_rows_that_come_as_a_tuple_or_a_list_are_still_one_array():
    examples = [(row, row, np.ones(2)) for row in X]
    for batch in tuple(zip(*examples, strict=True)), (list(X), X.tolist(), WEIGHTS):
        np.testing.assert_allclose(
            TrainTask([batch], tl.L2Loss(), optimizers.SGD(0.1)).next_batch()[:2], [X, X]
        )


if __name__ == "__main__":
    print(json.dumps(trained("all", n_microbatches=2)[1:]))
