import json
import math

import gin
import optax
import pytest

from laminax.errors import ConfigError
from laminax.supervised import lr_schedules as lr
from tests.optimizers import record_trax

RECORDED = [row for row in json.loads(record_trax.OUTPUTS.read_text()) if row[0] in lr.__all__]


@pytest.mark.parametrize(("name", "kwargs", "expected"), RECORDED)
def test_agrees_with_trax(name, kwargs, expected):
    values = [getattr(lr, name)(**kwargs)(step) for step in record_trax.STEPS]
    assert values == pytest.approx(expected, rel=1e-6, abs=2e-8)  # Trax takes its cosine in float32.
    assert {type(value) for value in values} == {float}


@pytest.mark.parametrize(
    ("ours", "from_zero"),
    [
        (
            lr.warmup_and_cosine_decay(4, 1, 20, min_value=0.1),
            optax.warmup_cosine_decay_schedule(0.2, 1, 4, 20, 0.1),
        ),
        (lr.warmup_and_linear_decay(0, 1, 20, min_value=0.1), optax.linear_schedule(1, 0.1, 20)),
        (lr.piecewise([5, 9], [1, 0.5, 0.1]), optax.piecewise_constant_schedule(1, {5: 0.5, 9: 0.2})),
        (lr.exponential_decay(2, 0.5, 4, min_value=0.1), optax.exponential_decay(2, 4, 0.5, end_value=0.1)),
        (lr.exponential_decay(2, 0.5, 4, staircase=True), optax.exponential_decay(2, 4, 0.5, staircase=True)),
    ],
)
def test_agrees_with_optax_which_counts_from_zero(ours, from_zero):
    assert [ours(step + 1) for step in range(25)] == pytest.approx(
        [float(from_zero(i)) for i in range(25)], rel=1e-5
    )


def test_a_run_no_longer_than_its_warmup_only_warms_up():
    assert [lr.warmup_and_cosine_decay(3, 1, 3)(step) for step in range(1, 5)] == [0.25, 0.5, 0.75, 0]
    assert [lr.warmup_and_linear_decay(3, 1, 2)(step) for step in range(1, 3)] == [0.25, 0.5]


def test_gin_binds_a_schedule():
    gin.parse_config("lr_schedules.warmup.n_warmup_steps = 1\nlr_schedules.warmup.max_value = 4")
    assert lr.warmup()(1) == 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lr.constant("1e-3"), "constant needs value to be a number"),
        (lambda: lr.constant(math.nan), "got nan"),
        (lambda: lr.warmup(-1, 1), "n_warmup_steps"),
        (lambda: lr.warmup_and_rsqrt_decay(1, -1), "max_value"),
        (lambda: lr.warmup_and_cosine_decay(1, 1, 0), "n_steps"),
        (lambda: lr.warmup_and_linear_decay(1, 1, 5, min_value=2), "min_value .* at most 1, got 2"),
        (lambda: lr.piecewise([5], [1]), "one more value"),
        (lambda: lr.piecewise(5, [1, 2]), "two lists"),
        (lambda: lr.piecewise([5, 5], [1, 2, 3]), "must rise"),
        (lambda: lr.exponential_decay(1, 2, 10), "decay_factor"),
        (lambda: lr.multifactor("constant * cosin_decay"), 'Did you mean "cosine_decay"'),
        (lambda: lr.ReduceOnPlateau(1, factor=1), "factor"),
        (lambda: lr.ReduceOnPlateau(1, min_delta=-1), "min_delta"),
        (lambda: lr.ReduceOnPlateau(1).set_state({"best": 1}), "state holds"),
        (lambda: lr.ReduceOnPlateau(1).observe(1, {"accuracy": 1, "f1": 1}), '"loss".*reports: accuracy, f1'),
    ],
)
def test_bad_values_are_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def rates(schedule, values, first_step=1):
    seen = []
    for step, value in enumerate(values, first_step):
        schedule.observe(step, {"loss": value})
        seen.append(schedule(step + 1))
    return seen


@pytest.mark.parametrize(("higher_is_better", "sign"), [(False, 1), (True, -1)])
def test_plateau_waits_then_reduces_down_to_its_floor(higher_is_better, sign):
    schedule = lr.ReduceOnPlateau(
        8, higher_is_better=higher_is_better, factor=0.5, patience=1, min_delta=0.1, min_value=3
    )
    values = [sign * value for value in (math.nan, 5, 6, 4, 3.95, 4, 4, 4, 4, 4)]
    assert rates(schedule, values) == [8, 8, 8, 8, 8, 4, 4, 3, 3, 3]


def test_plateau_takes_a_metric_as_the_history_spells_it():
    assert rates(lr.ReduceOnPlateau(8, "metrics/loss", factor=0.5, patience=0), [1, 2]) == [8, 4]


def test_plateau_resumes_from_json_and_counts_a_repeated_evaluation_once():
    first, second = (lr.ReduceOnPlateau(8, factor=0.5, patience=1) for _ in range(2))
    assert rates(first, [1, 2, 2, math.inf]) == [8, 8, 4, 4]
    second.set_state(json.loads(json.dumps(first.get_state(), allow_nan=False)))
    assert rates(second, [2, 2], first_step=4) == [4, 2]
