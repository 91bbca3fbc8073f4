"""Whole jobs on files: what the commands call."""
