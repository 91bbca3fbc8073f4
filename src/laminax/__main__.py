"""`python -m laminax`."""

from laminax.cli import main

if __name__ == "__main__":
    main()
