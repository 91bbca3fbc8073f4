import logging

import pytest

from laminax import cli, config
from tests.pipelines.bert.examples import write_trainable_bert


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


@pytest.fixture
def notices(caplog):
    caplog.set_level(logging.INFO, "laminax")
    return caplog


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return write_trainable_bert(tmp_path_factory.mktemp("bert"))
