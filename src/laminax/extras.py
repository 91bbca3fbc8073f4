"""Optional dependencies, imported on use."""

import importlib
from typing import Any

from laminax.errors import MissingExtraError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports `module`, or says which extra brings it. `purpose` starts the sentence: "Plotting"."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not module.startswith(error.name or module):
            raise  # It is installed, but one of its own dependencies is not.
        raise MissingExtraError(
            f'{purpose} needs {error.name or module}. Install it with: pip install "laminax[{extra}]"'
        ) from None
