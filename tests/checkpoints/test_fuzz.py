import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("readers", "rounds", "n_targets"),
    [
        ("own", 150, 12),
        pytest.param("own", 2000, 12, marks=pytest.mark.slow),
        pytest.param("tensorflow", 1000, 2, marks=pytest.mark.peers),
    ],
)
def test_a_damaged_file_gets_a_checkpoint_error_and_nothing_worse(
    tmp_path, request, readers, rounds, n_targets
):
    command = [sys.executable, "-m", "tests.checkpoints.fuzz", tmp_path, str(rounds), readers]
    result = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert result.stdout.count("refused") == n_targets and ": 0 of" not in result.stdout
