"""Whatever uses a run sees the bindings that made it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import laminax
from laminax import config, data, pipelines
from laminax import layers as tl
from laminax.supervised import train

ONES = np.ones((2, 1), np.float32)
STILL = ["train.optimizer = @SGD", "SGD.learning_rate = 0.0", "train.lr_schedule_fn = None"]


@config.configurable
def pooled_targets(factor=1.0):
    return factor * ONES


@config.configurable
def pooled_inputs():
    def batches(n_devices):
        with ThreadPoolExecutor(1) as pool:
            return [(ONES, pool.submit(pooled_targets).result(), ONES)] * 9

    return data.Inputs(batches)


@config.configurable
def ConstantOutput(level=0.0):
    return tl.Serial(tl.Dense(1), tl.Fn("Level", lambda x: 0 * x + level))


def configure(*bindings):
    model = "train.model = @ConstantOutput", "train.loss_fn = @L2Loss", "train.inputs = @pooled_inputs"
    config.parse(None, [*model, *STILL, "train.eval_steps = 1", "train.checkpoint_frequency = 2", *bindings])


def test_a_pool_that_prepares_data_sees_them_in_a_sweep_and_in_eval(tmp_path):
    configure("train.steps = 1")
    table = pipelines.sweep(tmp_path, "pooled_targets.factor = [2.0, 3.0]")
    assert [row["last_loss"] for row in table.rows] == pytest.approx([4, 9])
    assert pipelines.evaluate(tmp_path / table.rows[1]["run"])["loss"] == pytest.approx(9)


def test_steps_that_are_trained_anew_are_rebuilt_with_their_new_bindings(tmp_path):
    def train_to(step, level):
        configure(f"train.steps = {step}", f"ConstantOutput.level = {level}")
        train(tmp_path)

    train_to(4, level=1.0)
    train_to(5, level=5.0)
    for step in (4, 5):
        shutil.rmtree(tmp_path / f"checkpoints/step_{step:08}")
    train_to(4, level=5.0)
    assert [laminax.load(tmp_path, step=step)(ONES)[0, 0] for step in (2, 4)] == [1, 5]
