"""A run's folder and its typed record. `Run.open` is the one way to read a run."""
