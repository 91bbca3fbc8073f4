"""Supervised training: the compiled step, the loop, tasks, callbacks and schedules."""
