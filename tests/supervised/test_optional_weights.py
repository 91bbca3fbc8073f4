import numpy as np
import pytest

from laminax import layers as tl
from laminax import optimizers
from laminax.errors import LayerError
from laminax.supervised import EvalTask, Loop, TrainTask
from laminax.supervised.evaluation import Evaluator
from tests.layers.contract_cases import PROBABILITIES, TOKENS, X, Y
from tests.layers.contract_cases.basics import OF_WEIGHTED_TARGETS

CASES = {
    **{name: (getattr(tl, name), X, TOKENS) for name in OF_WEIGHTED_TARGETS.split()},
    **{name: (getattr(tl, name), X, Y) for name in ("L2Loss", "SmoothL1Loss")},
    "BinaryCrossEntropyLoss": (tl.BinaryCrossEntropyLoss, PROBABILITIES, TOKENS % 2),
    "BinaryCrossEntropySum": (tl.BinaryCrossEntropySum, PROBABILITIES, TOKENS % 2),
    "with a classifier": (lambda: tl.Accuracy(tl.ThresholdToBinary()), PROBABILITIES, TOKENS % 2),
    "in a Serial": (lambda: tl.Serial(tl.LogSoftmax(), tl.CrossEntropyLoss()), X, TOKENS),
}


@pytest.mark.parametrize("name", CASES)
def test_no_weights_are_weights_of_one(name):
    build, outputs, targets = CASES[name]
    expected = float(build()((outputs, targets, np.ones(targets.shape))))
    task = EvalTask([(outputs, targets)], [build()], ["value"])
    assert Evaluator(tl.Serial(), task)() == {"value": pytest.approx(expected)}


def test_a_direct_call_may_leave_the_weights_out():
    assert tl.L2Loss()((np.array([1.0, 5.0]), np.array([2.0, 2.0]))) == 5


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_binary_targets_need_no_sign(dtype):
    loss = tl.BinaryCrossEntropyLoss()((np.array([0.5, 0.75]), np.array([1, 0], dtype)))
    assert loss == pytest.approx(np.log(2 * 4) / 2)


@pytest.mark.parametrize("n_microbatches", [1, 2])
def test_a_loop_trains_and_evaluates_on_pairs(n_microbatches):
    batch, model = (
        (np.ones((4, 1)), np.full(4, 3.0)),
        tl.Dense(1, lambda shape, key: np.ones(shape), use_bias=False),
    )
    task = TrainTask([batch], tl.L2Loss(), optimizers.SGD(0.125))
    eval_task = EvalTask([batch], [tl.L2Loss(), tl.Fn("Error", lambda out, y: (y - out[:, 0]).mean())])
    loop = Loop(model, task, eval_tasks=eval_task, n_microbatches=n_microbatches, progress=False)
    loop.run(1)
    assert loop.run_evals() == {"L2Loss": 1.5**2, "Error": 1.5}  # The weight goes from 1 to 1 + 4 / 8.


@pytest.mark.parametrize(
    "loss",
    [
        tl.Fn("Triplet", lambda anchor, near, far: (anchor - near + far).mean()),
        tl.Serial(tl.Select([0, 2, 1]), tl.L2Loss()),
    ],
)
def test_a_last_input_that_is_not_known_to_be_weights_is_required(loss):
    with pytest.raises(LayerError, match=r"leaves 2 on the stack; .* needs 3"):
        Loop(tl.Dense(4), TrainTask([(X, Y)], loss, optimizers.SGD()))
