import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from laminax import layers as tl
from laminax import rl

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "dagger.py")


def test_a_student_that_falls_at_first_learns_to_balance_from_a_controller():
    controller = tl.Fn("Logits", lambda x: x @ np.outer([0.3, 1, 10, 2], [-1, 1]))
    expert, task = rl.Actor(controller, rl.Categorical(2)), rl.JaxCartPole()
    before, after = runpy.run_path(EXAMPLE)["dagger"](expert, task, n_rounds=1)
    assert before < 200 < 475 <= after


@pytest.mark.slow
def test_a_student_matches_a_trained_agent(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["dagger.py"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    expert, untrained, *_, student = map(float, re.findall(r": (.+)", capsys.readouterr().out))
    assert untrained < 200 < 475 <= min(expert, student)
