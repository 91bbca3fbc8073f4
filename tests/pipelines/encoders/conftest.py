import logging

import pytest

from tests.pipelines.encoders.examples import write_trainable_bert


@pytest.fixture
def notices(caplog):
    caplog.set_level(logging.INFO, "laminax")
    return caplog


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return write_trainable_bert(tmp_path_factory.mktemp("bert"))
