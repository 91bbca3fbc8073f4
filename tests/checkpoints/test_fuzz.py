import pytest

from tests import fuzzing


@pytest.mark.parametrize(
    ("readers", "rounds", "n_targets"),
    [
        ("own", 150, 13),
        pytest.param("own", 2000, 13, marks=pytest.mark.slow),
        pytest.param("tensorflow", 1000, 2, marks=pytest.mark.peers),
    ],
)
def test_a_damaged_file_gets_a_checkpoint_error_and_nothing_worse(tmp_path, readers, rounds, n_targets):
    printed = fuzzing.run("tests.checkpoints.fuzz", tmp_path, rounds, readers)
    assert printed.count("refused") == n_targets and ": 0 of" not in printed
