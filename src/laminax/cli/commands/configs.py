import sys

from laminax.cli import terminal


def command() -> None:
    """List the shipped configs."""
    from laminax import config

    shipped = config.shipped()
    width = max(map(len, shipped)) + 2
    for name, description in shipped.items():
        print(terminal.wrapped(f"{name:{width}}{description}", sys.stdout, indent=width))
