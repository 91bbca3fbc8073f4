import random
import time
from pathlib import Path

import gin
import jax
import numpy as np
import pytest

import laminax
from laminax import config
from laminax.checkpoints import CheckpointStore
from laminax.pipelines import evaluate, training
from laminax.runs.folder import RunFolder
from laminax.supervised import train
from laminax.supervised.flops import count_flops
from tests.processes import TINY_LM, memory, output_of, sets, started, wait_until
from tests.supervised import small_runs

pytestmark = pytest.mark.slow


def test_a_run_killed_twenty_times_ends_as_one_left_alone(tmp_path):
    bindings = sets(*TINY_LM, "train.steps=3000", "train.eval_frequency=20", "train.log_frequency=7")
    alone, killed = tmp_path / "alone", tmp_path / "killed"

    def train(run):
        return started("laminax", "train", "lm_small", *bindings, "--output-dir", run)

    def newest():
        return max(CheckpointStore(killed).steps(), default=0)

    def is_saving():
        return any(killed.glob("checkpoints/.step_*.tmp"))

    generator, n_in_mid_save = random.Random(0), 0
    for attempt in range(20):
        start = newest()
        with train(killed) as process:
            if attempt % 5 == 4:  # While it starts up and resumes.
                time.sleep(generator.uniform(0.5, 2.5))
            else:
                wait_until(lambda start=start: newest() > start, process)
                wait_until(is_saving, process) if attempt % 2 else time.sleep(generator.uniform(0, 0.05))
        n_in_mid_save += is_saving() and newest() > start
    assert n_in_mid_save >= 2
    assert newest() < 3000

    for run in (alone, killed):
        with train(run) as process:
            output_of(process)
    for name in ("weights.safetensors", "state.safetensors"):
        files = [(run / "checkpoints/step_00003000" / name).read_bytes() for run in (alone, killed)]
        assert files[0] == files[1]
    logs = [small_runs.without_speeds(RunFolder(run).lines()) for run in (alone, killed)]
    assert logs[0] == logs[1]


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the resident size from /proc")
def test_memory_stays_flat_over_twenty_thousand_steps(tmp_path):
    loop = small_runs.loop(tmp_path, log_at=100, eval_at=200, checkpoint_at=200)
    loop.run(2000)
    before = memory("VmRSS")
    loop.run(20_000)
    assert memory("VmRSS") - before < 5 * 2**20


def test_lm_small_learns_shakespeare_in_both_precisions(shared_data, tmp_path):
    losses = {}
    for precision in ("float32", "bfloat16"):
        with config.isolated():
            training.configure(
                "lm_small", [shared_data / "shakespeare/input.txt"], [f"Loop.precision='{precision}'"]
            )
            losses[precision] = train(tmp_path / precision).history.get("eval", "metrics/loss")[-1][1]
    assert losses["float32"] <= 1.90
    assert losses["bfloat16"] == pytest.approx(losses["float32"], abs=0.03)
    assert evaluate(tmp_path / "float32")["loss"] == pytest.approx(losses["float32"], abs=1e-5)
    assert laminax.load(tmp_path / "bfloat16").named_weights()["logits/kernel"].dtype == "float32"


def test_moe_small_learns_at_no_more_flops_than_lm_small(laminax, tmp_path):
    def flops(name):
        with config.isolated():
            config.parse(name)
            model = gin.query_parameter("train.model").scoped_configurable_fn(mode="train")
        tokens = np.zeros((12, 64), np.int32)
        weights, state = model.init(tokens)
        return count_flops(lambda it: model.pure_fn(tokens, it, state, jax.random.PRNGKey(0))[0], weights)

    assert 0.95 < flops("moe_small") / flops("lm_small") <= 1
    laminax("train", "moe_small", "--output-dir", tmp_path, "--set", "STEPS=200")
    assert evaluate(tmp_path)["loss"] < 2.8  # The frequencies of single letters would give about 3.


def test_xl_small_learns_and_evaluates_with_another_memory(laminax, tmp_path):
    laminax("train", "xl_small", "--output-dir", tmp_path, "--set", "STEPS=200")
    loss = evaluate(tmp_path)["loss"]
    assert loss < 2.8
    shorter, longer = (
        evaluate(tmp_path, overrides=[f"TransformerXL.eval_memory_length={it}"])["loss"] for it in (1, 128)
    )
    assert shorter > loss + 0.01 and 0 < abs(longer - loss) < 0.1
