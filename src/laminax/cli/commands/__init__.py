"""One module for each command. They import the library on use, so that `--help` is quick."""
