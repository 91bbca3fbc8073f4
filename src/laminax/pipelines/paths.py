"""How a run records the paths of its files."""

import os

from laminax.arguments import PathLike


def absolute(path: PathLike) -> str:
    """As a run records a path, so that it can be resumed and evaluated from any folder."""
    return os.path.abspath(os.path.expanduser(path))
