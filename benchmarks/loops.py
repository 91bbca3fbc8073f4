"""laminax's side of every training benchmark: steps through an ordinary `Loop`."""

import time


def steps_of(model, batches, loss, optimizer, seconds_a_call=0.5, **settings):
    """A unit for `harness.race`. Each call is one `run` of several steps, set-up and wind-down included."""
    from laminax.supervised import Loop, TrainTask

    loop, n_steps = Loop(model, TrainTask(batches, loss, optimizer), progress=False, **settings), 1

    def run():
        nonlocal n_steps
        start, n_taken = time.perf_counter(), n_steps
        loop.run(n_taken)
        n_steps = int(seconds_a_call / (time.perf_counter() - start) * n_taken) + 1
        return n_taken

    return run
