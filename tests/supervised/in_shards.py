"""Run as a script, on several CPU devices or processes, by `test_sharded_runs.py`. Prints JSON."""

import itertools
import json
import resource
import shutil
import sys
from pathlib import Path

import jax
import numpy as np

import laminax
from laminax import layers as tl
from laminax import optimizers
from laminax.supervised import Loop, TrainTask, hosts, sharding, trainer_lib
from tests.processes import memory
from tests.supervised import small_runs

WIDTH, DEPTH = 1536, 24
WEIGHT_BYTES = 4 * DEPTH * WIDTH * (WIDTH + 1)


def final_state(run):
    arrays = run.state.weights | run.state.non_weight_arrays()
    return {name: it.ravel().tolist() for name, it in sharding.to_host(arrays).items()}


def share_held(model):
    weights = model.named_weights().values()
    return sum(it.addressable_data(0).nbytes for it in weights) / sum(it.nbytes for it in weights)


def small_run(folder=None, **settings):
    return small_runs.loop(folder, ema_decay=0.9, eval_tasks=None, **settings)


def four_devices(folder):
    split = {"sharding": sharding.fully_sharded(), "checkpoint_format": "sharded"}
    (unsharded := small_run(n_devices=1)).run(12)
    small_run(folder / "4", **split).run(6)
    seen = {"unsharded": final_state(unsharded)}
    for n_devices, settings in [(2, split), (1, {})]:
        resumed = small_run(
            shutil.copytree(folder / "4", folder / f"{n_devices}"), n_devices=n_devices, **settings
        )
        resumed.run_until(12)
        seen[f"on {n_devices}"] = final_state(resumed)
    return seen


def imported(folder, *joining):
    if joining:
        hosts.join(joining[0], 2, int(joining[1]))
    tokens, seen = np.int32([[3, 4, 4]]), {}
    for name, quantize in [("floats", None), ("int8", "int8")]:
        whole = laminax.models.from_pretrained(folder, quantize=quantize)[0].adapted(lora=2)
        with sharding.by_shard(sharding.fully_sharded()):
            model = laminax.models.from_pretrained(folder, quantize=quantize)[0].adapted(lora=2)
        weights = [sharding.to_host(it.named_weights()) for it in (whole, model)]
        seen[name] = {
            "share": share_held(model),
            "is_equal": jax.tree.all(jax.tree.map(np.array_equal, *weights)),
        }
        task = TrainTask(
            itertools.repeat((np.tile(tokens, (4, 1)),) * 2), tl.CrossEntropyLoss(), optimizers.Adam()
        )
        run = folder.parent / name
        Loop(model, task, output_dir=run, sharding=sharding.fully_sharded(), progress=False).run(3)
    return seen


def imported_by_train(folder):
    shares = []

    def loop_fn(model, *arguments, **settings):
        shares.append(share_held(model))
        return Loop(model, *arguments, **settings)

    bindings = [f"checkpoint='{folder}'", "text_inputs.context=8", "Loop.sharding=@fully_sharded()"]
    (text := folder.parent / "text.txt").write_text("all work and no play " * 200)
    laminax.config.parse("gpt2_finetune", [*bindings, f"text_inputs.path='{text}'"])
    trainer_lib.train(folder.parent / "run", steps=0, loop_fn=loop_fn)
    return shares[0]


def two_hosts(folder, address, process_id, n_steps, *failing):
    """The process `failing` can write no file of over 100 bytes, as on a full disk."""
    hosts.join(address, 2, int(process_id))
    run = small_run(folder, sharding=sharding.fully_sharded())
    if process_id in failing:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    try:
        run.run_until(int(n_steps))
    except laminax.errors.CheckpointError as error:
        return str(error)
    run.save_checkpoint("whole")
    return final_state(run)


def large_run(folder, width, **settings):
    model = tl.Serial([tl.Dense(width) for _ in range(DEPTH)])
    rows = np.ones((4, width), np.float32)
    task = TrainTask(itertools.repeat((rows, rows, rows)), tl.L2Loss(), optimizers.Adam(1e-6))
    return Loop(model, task, output_dir=folder, progress=False, n_checkpoints_to_keep=1, **settings)


def peaks(folder, n_steps, *joining):
    """In multiples of the weights, beyond what the same run takes with next to none."""
    laminax.tune_cpu()
    settings = {}
    if joining:
        hosts.join(joining[0], 4, int(joining[1]))
        settings["sharding"] = sharding.fully_sharded()

    def peak():
        return memory("VmHWM")  # `ru_maxrss` would start at the peak of the process that started this one.

    large_run(folder / f"tiny_{n_steps}", 8, **settings).run(1)
    libraries, run = peak(), large_run(folder / "large", WIDTH, **settings)
    seen = {"first_step": run.step, "starting": (peak() - libraries) / WEIGHT_BYTES}
    run.run(int(n_steps))
    return seen | {"training": (peak() - libraries) / WEIGHT_BYTES}


if __name__ == "__main__":
    job, folder, *arguments = sys.argv[1:]
    print(json.dumps(globals()[job](Path(folder), *arguments)))
