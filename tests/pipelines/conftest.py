import pytest

from laminax import cli, config


@pytest.fixture
def laminax(capsys):
    """Runs a command in this process, and gives all that it printed."""

    def run(*arguments, status=0):
        with config.isolated(inherit=True), pytest.raises(SystemExit) as stop:
            cli.main(["--no-tuning", *map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert stop.value.code == status, printed
        return printed

    return run
