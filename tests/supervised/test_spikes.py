import json

import jax
import numpy as np
import pandas
import pytest

from laminax import layers as tl
from laminax import optimizers
from laminax.checkpoints import CheckpointStore
from laminax.supervised import Loop, SpikeFilter, TrainTask
from tests.processes import output_of, started


def trained(levels, folder=None, n_steps=None, spikes=True):
    """The loss is a level plus the weight, which each applied step lowers by 2 ** -10."""
    model = tl.Dense(1, lambda shape, _: np.zeros(shape, np.float32), use_bias=False)
    batches = [(np.ones((2, 1), np.float32), np.full(2, it, np.float32)) for it in levels]
    task = TrainTask(
        batches, tl.Fn("Level", lambda y, level: y.mean() + level.mean()), optimizers.SGD(2**-10)
    )
    loop = Loop(
        model,
        task,
        output_dir=folder,
        skip_spikes=SpikeFilter(4, 0.9, 10) if spikes else None,
        progress=False,
    )
    loop.run_until(n_steps or len(levels))
    return round(-1024 * float(model.weights[0, 0])), loop


def noisy(n_steps):
    return 5 + 0.1 * (-1.0) ** np.arange(n_steps)


def test_only_a_rise_after_the_burn_in_is_skipped_and_logged_and_a_resumed_run_agrees(tmp_path, caplog):
    levels = noisy(100)
    levels[[3, 60, 62, 80, 90]] = 7, 1e6, 7, 2, np.nan
    trained(levels, tmp_path, n_steps=61)
    assert CheckpointStore(tmp_path).healthy_step() == 1
    n_applied, resumed = trained(levels, tmp_path)
    assert n_applied == 97
    assert [it[:16] for it in caplog.messages if "spike" in it] == ["Skipped step 61:", "Skipped step 63:"]
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert sum(it.get("skipped_steps", 0) for it in lines) == 3
    np.testing.assert_array_equal(resumed.state.loss_moments["0"], trained(levels)[1].state.loss_moments["0"])


def test_a_loss_that_stays_high_is_accepted_and_the_filter_can_join_a_run(tmp_path, caplog):
    levels = noisy(100) + 50 * (np.arange(100) >= 50)
    trained(levels, tmp_path, n_steps=5, spikes=False)
    assert 85 < trained(levels, tmp_path)[0] < 95
    assert "afresh" not in caplog.text


def moments_after(losses):
    spikes = SpikeFilter()
    return jax.lax.scan(lambda *it: spikes.judge(*it)[::-1], spikes.initial_moments(), np.float32(losses))[0]


def test_the_moments_start_as_plain_ones_and_end_as_moving_ones():
    losses = np.random.default_rng(0).normal(5, 0.1, 1000)
    np.testing.assert_allclose(moments_after(losses[:40]), [40, losses[:40].mean(), losses[:40].var()], 1e-4)
    moving = pandas.Series(losses).ewm(alpha=0.02, adjust=False)
    expected = [1000, moving.mean().iloc[-1], moving.var(bias=True).iloc[-1]]
    np.testing.assert_allclose(moments_after(losses), expected, 1e-4)


@pytest.mark.parametrize(("steps", "n_steps"), [([0], 100), ([1], 100), ([3], 100), ([0, 1], 5000)])
def test_an_outlier_in_the_burn_in_does_not_hide_later_spikes(steps, n_steps):
    losses = noisy(n_steps)
    losses[steps] = 1e20
    assert SpikeFilter().judge(moments_after(losses), 50.0)[0]


@pytest.mark.parametrize("step", [0, 1])
def test_a_loss_of_zero_at_the_start_does_not_make_spikes_of_ordinary_ones(step):
    losses = noisy(100)
    losses[step] = 0
    assert not SpikeFilter().judge(moments_after(losses), 5.2)[0]


def test_four_devices_with_sharded_experts_have_the_losses_of_one_and_skip_the_same_step():
    with started("tests.supervised.systems_on_devices", n_devices=4) as process:
        one, four = json.loads(output_of(process).splitlines()[-1])
    np.testing.assert_allclose(four["loss"], one["loss"], rtol=1e-5)
    assert one["skipped_steps"] == four["skipped_steps"] == [[9, 1]]
    assert (one["experts_on_a_device"], four["experts_on_a_device"]) == (4, 2)
    assert max(share for _, share in four["expert_overflow"]) > 0
