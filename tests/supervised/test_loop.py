import itertools

import jax
import numpy as np
import optax
import pytest

from laminax import layers as tl
from laminax import lr, optimizers, shapes
from laminax.errors import ConfigError, DataError, LayerError, TrainingError
from laminax.supervised import callbacks
from laminax.supervised.evaluation import Evaluator
from laminax.supervised.history import History
from laminax.supervised.training import EvalTask, Loop, TrainTask
from tests.supervised import small_runs
from tests.supervised.small_runs import arrays

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
Y = X @ np.array([[1.0], [-2.0], [0.5]], np.float32)
BATCH = (X, Y, np.ones_like(Y))


def linear(stream=None, optimizer=None, schedule=None, loss=None, **settings):
    layer = tl.Dense(1, use_bias=False)
    layer.weights = np.zeros((3, 1))
    task = TrainTask(
        stream or itertools.repeat(BATCH), loss or tl.L2Loss(), optimizer or optimizers.SGD(0.1), schedule
    )
    return Loop(layer, task, progress=False, **settings)


def descend(rates):
    """The weights after each step of gradient descent, in NumPy."""
    weights = [np.zeros((3, 1))]
    for rate in rates:
        weights.append(weights[-1] - rate * 2 * X.T @ (X @ weights[-1] - Y) / len(X))
    return weights[1:]


def test_steps_follow_gradient_descent_and_the_schedule_counts_from_one():
    loop = linear(schedule=lambda step: 0.01 * step)
    loop.run(2)
    held = loop.model.weights
    loop.run(3)
    expected = descend([0.01, 0.02, 0.03, 0.04, 0.05])
    np.testing.assert_allclose(loop.model.weights, expected[-1], atol=1e-6)
    np.testing.assert_allclose(held, expected[1], atol=1e-6, err_msg="what the user held was not donated")
    assert loop.history.get("train", "metrics/L2Loss") == [(1, pytest.approx(np.mean(Y**2)))]
    assert History.from_dict(loop.history.to_dict()).get("train", "training/learning_rate") == [(1, 0.01)]


def test_an_optax_transformation_trains_and_takes_a_schedule_only_if_it_can():
    loop = linear(optimizer=optax.inject_hyperparams(optax.sgd)(1.0), schedule=lr.constant(0.1))
    loop.run(3)
    np.testing.assert_allclose(loop.model.weights, descend([0.1] * 3)[-1], atol=1e-6)
    with pytest.raises(ConfigError, match="inject_hyperparams"):
        linear(optimizer=optax.sgd(0.1), schedule=lr.constant(0.1))


def test_a_callback_sees_and_may_change_the_weights():
    seen = []

    class Zero(callbacks.TrainingStepCallback):
        def on_step_end(self, step):
            seen.append(np.asarray(layer.weights))
            layer.weights = np.zeros((3, 1))

    loop = linear(callbacks=[Zero])
    layer = loop.model
    loop.run(3)
    np.testing.assert_allclose(seen, descend([0.1]) * 3, atol=1e-6)


def test_hyperparameters_change_without_a_recompile():
    n_traces = []
    dropout = tl.Dropout(0.5)
    model = tl.Serial(tl.Dense(1), tl.Fn("Count", lambda x: n_traces.append(1) or x), dropout)
    loop = Loop(
        model, TrainTask(itertools.repeat(BATCH), tl.L2Loss(), optimizers.Adam(0.1)), log_at=1, progress=False
    )
    loop.run(2)
    n_before, weights = len(n_traces), arrays(loop)
    dropout.rate, loop.tasks[0].optimizer.opt_params["learning_rate"] = 0.0, 0
    loop.tasks[0].optimizer.opt_params["weight_decay_rate"] = 0.0
    loop.run(1)
    assert len(n_traces) == n_before
    np.testing.assert_equal(arrays(loop), weights)
    plain = np.mean((X @ weights["dense_0/kernel"] + weights["dense_0/bias"] - Y) ** 2)
    assert loop.history.get("train", "training/loss")[-1] == (3, pytest.approx(plain, rel=1e-5))


@pytest.mark.parametrize(("n_rows", "loss"), [(12, tl.CrossEntropyLoss), (13, tl.CrossEntropySum)])
def test_four_microbatches_equal_one_batch_despite_unequal_padding(n_rows, loss):
    def trained(n_microbatches):
        task = TrainTask(small_runs.batches(n_rows), tl.Serial(tl.LogSoftmax(), loss()), optimizers.SGD(0.1))
        loop = Loop(
            small_runs.model(0, normalizes=False), task, n_microbatches=n_microbatches, progress=False
        )
        loop.run(3)
        return arrays(loop), loop.history.get("train", "training/loss")

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-5), trained(4), trained(1))


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_evaluation_is_the_same_for_any_batch_size_and_has_dropout_off(batch_size):
    tokens, targets, weights = map(np.stack, zip(*small_runs.examples(), strict=True))
    model = small_runs.model(dropout=0.5, normalizes=False)
    model.init(shapes.signature(tokens), np.zeros(2, np.uint32))
    table, kernel, bias = jax.tree.leaves(jax.device_get(model.weights))
    logits = table[tokens] @ kernel + bias
    losses = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, targets[..., None], -1)[..., 0]
    hits = [((logits.argmax(-1) == it) & (targets == it)).sum() for it in range(8)]
    sizes = [(logits.argmax(-1) == it).sum() + (targets == it).sum() for it in range(8)]

    metrics = [tl.CrossEntropyLoss(), tl.MacroAveragedFScore(), tl.Fn("Mean", lambda x: x.mean())]
    task = EvalTask(small_runs.batches(batch_size, repeat=False), metrics, n_eval_batches=None)
    expected = [np.average(losses, weights=weights), np.mean(2 * np.divide(hits, sizes)), logits.mean()]
    evaluate = Evaluator(model, task)
    for _ in range(2):
        assert list(evaluate().values()) == pytest.approx(expected, abs=1e-5)


def test_the_moving_average_is_what_is_evaluated():
    eval_task = EvalTask([BATCH], [tl.L2Loss()])
    loop = linear(eval_tasks=eval_task, ema_decay=0.5)
    loop.run(4)
    first, second, third, fourth = descend([0.1] * 4)
    average = (first + second) / 8 + third / 4 + fourth / 2
    assert loop.run_evals() == {"L2Loss": pytest.approx(np.mean((X @ average - Y) ** 2), rel=1e-5)}
    np.testing.assert_allclose(loop.model.weights, fourth, atol=1e-6)


def test_an_eval_model_gets_the_weights():
    eval_model = tl.Serial(tl.Dense(1, use_bias=False, name="other"), tl.Negate())
    loop = linear(eval_model=eval_model, eval_tasks=EvalTask([BATCH], [tl.L2Loss()]))
    loop.run(2)
    assert loop.run_evals()["L2Loss"] == pytest.approx(
        np.mean((-X @ descend([0.1] * 2)[-1] - Y) ** 2), rel=1e-5
    )


def test_tasks_take_turns_and_a_losss_own_weights_train():
    head = tl.Dense(1)
    tasks = [
        TrainTask(
            itertools.repeat(BATCH), tl.Serial(tl.Sum(-1, keepdims=True), tl.L2Loss()), optimizers.SGD(0.05)
        ),
        TrainTask(itertools.repeat((X, -Y, BATCH[2])), tl.Serial(head, tl.L2Loss()), optimizers.Adam(0.05)),
    ]
    loop = Loop(tl.Dense(2), tasks, progress=False)
    loop.run(1000)
    assert [int(task.n_updates) for task in loop.state.tasks] == [500, 500]
    np.testing.assert_allclose(loop.model(X).sum(-1, keepdims=True), Y, atol=0.05)
    np.testing.assert_allclose(head(loop.model(X)), -Y, atol=0.05)


def test_frozen_weights_stay():
    loop = small_runs.loop(optimizer=optimizers.AdamW(0.1, frozen="embedding_0"))
    before = arrays(loop)
    loop.run(2)
    assert [path for path in before if np.all(arrays(loop)[path] == before[path])] == ["embedding_0/table"]


def test_bfloat16_rounds_products_and_keeps_float32_weights():
    loop = linear(precision="bfloat16")
    loop.run(3)
    error = np.abs(loop.model.weights - descend([0.1] * 3)[-1]).max()
    assert loop.model.weights.dtype == np.float32
    assert 1e-5 < error < 1e-2


def test_a_step_that_is_not_finite_is_skipped_and_several_stop_the_run(caplog):
    bad = (X * np.nan, *BATCH[1:])
    loop = linear([BATCH, bad, BATCH, bad, bad, bad, BATCH], max_skipped_steps=3)
    loop.run(3)
    assert "Skipped step 2" in caplog.text
    with pytest.raises(TrainingError, match=r"step 6 .* dense_0/kernel is not finite, after 3"):
        loop.run(3)
    np.testing.assert_allclose(loop.model.weights, descend([0.1] * 2)[-1], atol=1e-6)


@pytest.mark.parametrize("bad_step", [1, 3])
def test_a_token_outside_the_vocabulary_stops_the_run(bad_step, tmp_path):
    stream = list(itertools.islice(small_runs.batches(), 3))
    stream[bad_step - 1][0][0, 0] = 99
    with pytest.raises(LayerError, match="Embedding_8_16 in embedding_0 got token id 99, but has only 8"):
        small_runs.loop(tmp_path / "run", stream=stream).run(3)
    assert (tmp_path / "run").exists() == (bad_step > 1)


def test_data_that_runs_out_says_so_and_loses_nothing(tmp_path):
    with pytest.raises(DataError, match="it has 3 batches, for 5 steps"):
        linear([BATCH] * 3, output_dir=tmp_path / "run").run(5)
    assert not (tmp_path / "run").exists()
    with pytest.raises(DataError, match="ran out after batch 3"):
        linear(iter([BATCH] * 3), output_dir=tmp_path / "run").run(5)
    assert linear(output_dir=tmp_path / "run").step == 3


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"stream": [BATCH[:1]]}, LayerError, "leaves 1 on the stack; L2Loss needs 2 or 3"),
        ({"loss": tl.BinaryCrossEntropy()}, LayerError, "leaves 3 on the stack; BinaryCrossEntropy needs 2"),
        (
            {"loss": tl.Fn("Rows", lambda a, b, w: a - b)},
            LayerError,
            r"Rows must give one number, got float32\[8, 1\]",
        ),
        ({"loss": tl.L2Loss}, ConfigError, "needs layers as loss_layer"),
        ({"stream": [("text",)]}, DataError, "must hold arrays of numbers"),
        ({"stream": iter(())}, DataError, "training data is empty"),
        ({"n_devices": 99}, ConfigError, "n_devices is 99"),
        ({"precision": "half"}, ConfigError, 'got "half"'),
        ({"sharding": {"dense_1": ["data"]}}, ConfigError, '"dense_1" matches no weight'),
    ],
)
def test_a_loop_that_cannot_work_is_refused_at_once(settings, error, message):
    with pytest.raises(error, match=message):
        linear(**settings)


def test_early_stopping_stops_and_stays_stopped(tmp_path):
    for _ in range(2):
        stopper = callbacks.EarlyStopping(patience=2, min_delta=100)
        loop = small_runs.loop(tmp_path, callbacks=[stopper])
        loop.run(50)
        assert loop.step == 10  # The best is at step 1; those at 5 and 10 do not beat it.


def test_tensorboard_and_the_profiler_write_their_files(tmp_path):
    profile = callbacks.Profile(first_step=2, last_step=3)
    linear(output_dir=tmp_path, callbacks=[callbacks.TensorBoard, profile]).run(4)
    (events,) = (tmp_path / "tensorboard").iterdir()
    assert b"train/gradients_l2" in events.read_bytes()
    assert len(list((tmp_path / "profile").rglob("*.xplane.pb"))) == 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: callbacks.EarlyStopping("accuracy"), "takes the loop first, got 'accuracy'"),
        (lambda: callbacks.Profile(5), "takes the loop first, got 5"),
        (lambda: callbacks.EarlyStopping(min_delta=-1), "min_delta to be a number of at least 0"),
        (lambda: callbacks.Profile(first_step=20), "last_step to be a whole number of at least 20"),
        (lambda: linear(callbacks=[callbacks.Profile]).run(1), "give an output_dir"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_the_first_step(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_a_stream_may_fill_one_buffer_again_and_again():
    def refilled():
        buffer = np.zeros((1, 1), np.float32)
        for value in (1, 2, 3):
            buffer[:] = value
            yield buffer, np.zeros((1, 1)), np.ones((1, 1))

    task = EvalTask(refilled(), [tl.L2Loss()], n_eval_batches=None)
    assert Evaluator(tl.Serial(), task)() == {"L2Loss": pytest.approx((1 + 4 + 9) / 3)}


def test_state_that_starts_as_a_plain_zero_becomes_what_forward_makes_of_it():
    class Average(tl.Layer):
        def init_weights_and_state(self, input_signature):
            self.state = 0

        def forward(self, x):
            self.state = 0.5 * self.state + 0.5 * x.mean(axis=0)
            return x

    task = TrainTask([BATCH] * 3, tl.L2Loss(), optimizers.SGD())
    Loop(tl.Serial(average := Average(), tl.Dense(1)), task, progress=False).run(3)
    np.testing.assert_allclose(average.state, 0.875 * X.mean(axis=0), rtol=1e-5)


def test_weights_that_are_set_after_saving_are_trained_on(tmp_path):
    loop = linear(output_dir=tmp_path)
    model = loop.model
    loop.run(2)
    loop.save_checkpoint("best")
    model.weights = np.zeros((3, 1))
    loop.run(1)
    np.testing.assert_allclose(model.weights, descend([0.1])[0], atol=1e-6)
    np.testing.assert_allclose(
        model.init_from_file(tmp_path / "best.pkl.gz")[0], descend([0.1] * 2)[1], atol=1e-6
    )


def test_an_evaluation_that_fails_loses_no_step_and_leaves_no_gap(tmp_path):
    with pytest.raises(DataError, match="evaluation data ran out"):
        linear(output_dir=tmp_path, eval_at=4, eval_tasks=EvalTask(iter([BATCH]), [tl.L2Loss()])).run(8)
    loop = linear(output_dir=tmp_path, eval_at=4, eval_tasks=EvalTask([BATCH], [tl.L2Loss()]))
    assert loop.step == 4
    loop.run(4)
    assert [step for step, _ in loop.history.get("eval", "metrics/L2Loss")] == [1, 4, 8]


def test_a_misspelt_metric_is_refused_before_the_first_step():
    loop = linear(eval_tasks=EvalTask([BATCH], [tl.L2Loss()]), callbacks=[callbacks.EarlyStopping])
    with pytest.raises(ConfigError, match='watches "loss", but the eval metrics are: L2Loss'):
        loop.run(5)
    assert loop.step == 0
