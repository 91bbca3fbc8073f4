"""What is left unimported until it is needed."""

import subprocess
import sys

HELP = """
import contextlib
from laminax import cli
for arguments in (["--help"], ["--version"], ["train", "--help"], ["generate", "--help"], ["train"]):
    with contextlib.suppress(SystemExit):
        cli.main(arguments)
"""


def imported_by(program):
    listing = f"{program}\nimport sys\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def test_help_the_version_and_a_usage_error_import_no_jax():
    assert not imported_by(HELP) & {"jax", "numpy"}


def test_the_models_import_neither_tokenizers_nor_the_hub():
    assert not imported_by("import laminax.models") & {"tokenizers", "huggingface_hub"}
