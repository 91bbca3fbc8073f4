"""Fitting text to a terminal, which by itself would break lines in the middle of a word."""

import shutil
import textwrap
from typing import TextIO


def wrapped(text: str, stream: TextIO, indent: int = 2) -> str:
    """Long lines go on at `indent`. For a pipe or a file they stay whole."""
    if not stream.isatty():
        return text
    wrapper = textwrap.TextWrapper(
        shutil.get_terminal_size().columns,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(map(wrapper.fill, text.split("\n")))
