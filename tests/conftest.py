import os
import re
import signal
import tempfile
from pathlib import Path

import gin
import jax
import pytest

from laminax import cli, tune_cpu
from laminax.config import isolated

# A shell's background jobs and nohup ignore these signals, which a run would then ignore too.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

SHARED_DATA = Path(os.environ.get("LAMINAX_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


collect_ignore_glob = ["extensions/toy_*.py"]  # Importing one registers it.

# These train whole models or start processes, so `make test` leaves them to `make test-integration`.
INTEGRATION = re.compile(
    r"tests/(accelerators|cli|examples|extensions|pipelines|research|rl|trax_parity)/"
    r"|tests/supervised/(?!decoding/|test_(flops|loop|lr_schedules)\.py)"
    r"|/test_(frozen|fuzz|kfac|manual|policy|replaced_layers|stored_programs|stored_runs|transformer_xl)\.py"
)


def pytest_itemcollected(item):
    if INTEGRATION.search(item.nodeid):
        item.add_marker("integration")


def pytest_configure(config):
    # The commands cache compiled programs, which tests should keep out of the user's own cache.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "compiled")
    # The quick tests spend their time compiling tiny programs, not running them.
    if "not slow" in config.option.markexpr and "not peers" in config.option.markexpr:
        jax.config.update("jax_disable_most_optimizations", True)
        cache = tempfile.TemporaryDirectory()  # Many of them compile the same step.
        config.add_cleanup(cache.cleanup)
        jax.config.update("jax_compilation_cache_dir", cache.name)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    else:
        tune_cpu()  # As the commands do, for the long runs' sake.


@pytest.fixture(autouse=True)
def clean_gin():
    yield
    gin.clear_config()


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public data sets are not in ../shared/data or $LAMINAX_TEST_DATA")
    return SHARED_DATA


@pytest.fixture
def laminax(capsys):
    """Runs a command in this process, and gives all that it printed."""

    def run(*arguments, status=0):
        with isolated(inherit=True), pytest.raises(SystemExit) as stop:
            cli.main(["--no-tuning", *map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert stop.value.code == status, printed
        return printed

    return run
