"""Prints the plan for a config, then the memory that training it takes. For Linux with glibc."""

import ctypes
import json
import sys
from pathlib import Path

import jax

from laminax import config
from laminax.pipelines import planning
from laminax.supervised import train
from laminax.supervised.callbacks import TrainingStepCallback
from tests.processes import memory


def resident():
    ctypes.CDLL(None).malloc_trim(0)  # What compiling has freed.
    return memory("VmRSS")


class SecondStep(TrainingStepCallback):
    uses_model = False

    def call_at(self, step):
        return step == 2

    def on_step_begin(self, step):
        resident()
        Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.

    def on_step_end(self, step):
        jax.block_until_ready(self.loop.state)
        print(json.dumps({"planned": planned, "measured": (memory("VmHWM") - before) / jax.device_count()}))
        sys.exit()  # Before it evaluates and saves.


if __name__ == "__main__":
    folder, name, *bindings = sys.argv[1:]
    config.parse(name, [*bindings, "Loop.progress=False", "train.eval_first_step=False"])
    planned, before = planning.plan().memory, resident()
    train(folder, callbacks=[SecondStep])
