import itertools

import numpy as np
import pytest

import laminax
from laminax import layers as tl
from laminax import optimizers
from laminax.supervised import EvalTask, Loop, TrainTask
from laminax.supervised.callbacks import EarlyStopping

X = np.random.default_rng(0).normal(size=(5, 4, 1)).astype(np.float32)
BATCHES = [(x, 2 * x) for x in X]


def run(model, n_steps, eval_tasks, **settings):
    task = TrainTask(itertools.cycle(BATCHES), tl.L2Loss(), optimizers.SGD())
    Loop(model, task, eval_tasks=eval_tasks, progress=False, **settings).run(n_steps)


def measured(batches, n_eval_batches):
    return EvalTask(batches, [tl.L2Loss()], ["loss"], n_eval_batches)


@pytest.mark.parametrize(("momentum", "n_warnings"), [(0.999, 1), (0.9, 0), (1.0, 0)])
def test_statistics_that_have_hardly_moved_get_one_warning(momentum, n_warnings, caplog):
    model = tl.Serial([tl.BatchNorm(axis=0, momentum=momentum) for _ in range(2)])
    run(model, 30, measured(BATCHES, None), eval_at=10)
    laminax.predict(model, X[0])
    assert len(caplog.records) == n_warnings
    assert caplog.text.count("After 10 training steps at momentum=0.999, 99% of") == n_warnings


def test_an_accuracy_of_the_largest_of_one_output_gets_a_warning(caplog):
    run(tl.Dense(1), 1, EvalTask(BATCHES, [tl.Accuracy(tl.ThresholdToBinary(0))]))
    assert not caplog.text
    run(tl.Dense(1), 1, EvalTask(BATCHES, [tl.Accuracy()]))
    assert caplog.text.count("always picks class 0") == 1


def test_predict_and_load_warn_of_them_too(tmp_path, caplog):
    run(model := tl.BatchNorm(axis=0), 300, None, output_dir=tmp_path)
    assert not caplog.text
    laminax.predict(model, X[0])
    laminax.load(tmp_path, tl.BatchNorm(axis=0))
    assert caplog.text.count("After 300 training steps at momentum=0.999, 74% of") == 2
    assert "Train for 4,603 steps, or lower BatchNorm.momentum to 0.9." in caplog.text


@pytest.mark.parametrize(
    ("eval_tasks", "decision", "message"),
    [
        ([(BATCHES, 1)], "loss", "The best checkpoint is decided on one batch"),
        ([(BATCHES, 2)], "stop", "The early stop is decided on 2 batches"),
        ([(BATCHES, None), (BATCHES, 1)], "task_1/loss", "The best checkpoint is decided on one batch"),
        ([(BATCHES, None), (BATCHES, 1)], "loss", None),
        ([(BATCHES, 1)], None, None),
        ([(BATCHES, None)], "stop", None),
        ([(BATCHES, 5)], "loss", None),
        ([(BATCHES + BATCHES[::-1], 5)], "loss", None),
    ],
)
def test_a_decision_on_a_few_changing_batches_gets_one_warning(
    eval_tasks, decision, message, tmp_path, caplog
):
    settings = (
        {"callbacks": [EarlyStopping(patience=9)]}
        if decision == "stop"
        else {"checkpoint_low_metric": decision}
    )
    run(tl.Dense(1), 4, [measured(*it) for it in eval_tasks], eval_at=1, output_dir=tmp_path, **settings)
    assert [it.message.partition(" of evaluation")[0] for it in caplog.records] == (
        [message] if message else []
    )
