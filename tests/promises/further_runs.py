"""The other kinds of run that format 1 stored: a pretrained language model, and the remaining tasks.

`stored/format_1_further` is what `store` wrote with release e6bf64f as the installed package.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import laminax
from laminax import cli, config

SAVED_AT, LAST_STEP = 4, 6
QUICKLY = "finetune.learning_rate=0.03", "finetune.dropout=0.0", "finetune.batch_size=2"
SMALL_TEXT = "checkpoint='tiny_gpt2'", "text_inputs.context=8", "train.eval_steps=1"

# For each run: its command, its bindings, and the file to predict on.
RUNS = {
    "gpt2": (["train", "gpt2_finetune", "--data", "text.txt"], SMALL_TEXT, None),
    "regression": (
        [
            "finetune",
            "bert",
            "--train",
            "pairs.csv",
            "--text",
            "a",
            "--text-pair",
            "b",
            "--label",
            "likeness",
        ],
        QUICKLY,
        "pairs.csv",
    ),
    "tagging": (["finetune", "bert", "--train", "tags.conll"], QUICKLY, "tags.conll"),
}


def command(*arguments):
    with config.isolated():
        try:
            cli.main(["--no-tuning", "--debug", *arguments])
        except SystemExit as stop:
            assert stop.code == 0


def train(name):
    arguments, bindings, _ = RUNS[name]
    cadence = [f"train.{it}_frequency={SAVED_AT}" for it in ("eval", "checkpoint")]
    bindings = [*bindings, f"train.steps={LAST_STEP}", "train.eval_first_step=False", *cadence]
    command(*arguments, *(word for it in bindings for word in ("--set", it)), "--output-dir", name)


def outputs(name):
    """The rows that `predict` writes, or the scores of the next token."""
    if table := RUNS[name][2]:
        command("predict", name, table, "--output", f"{name}.jsonl")
        return [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()[:2]]
    return laminax.load(name)(np.int32([[3, 4, 4]]))[0, -1].tolist()


def final_weights(name):
    """The size of each, but for keys' biases, whose gradient is rounding."""
    weights = load_file(Path(name, "checkpoints", f"step_{LAST_STEP:08}", "weights.safetensors"))
    return {path: float(np.abs(it).sum()) for path, it in weights.items() if not path.endswith("key/bias")}


def store(folder):
    """Call it in a folder with the data files and the tiny models `bert` and `tiny_gpt2`."""
    recorded = {}
    for name in RUNS:
        train(name)
        recorded[name] = {"final_weights": final_weights(name)}
        shutil.rmtree(Path(name, "checkpoints", f"step_{LAST_STEP:08}"))
        shutil.copytree(name, folder / name, ignore=shutil.ignore_patterns(".lock"))
        recorded[name]["outputs"] = outputs(name)
        written = folder / name / "config.gin"
        written.write_text(written.read_text().replace(f"{Path.cwd()}/", ""))
    for name in ("text.txt", "pairs.csv", "tags.conll"):
        shutil.copy(name, folder)
    (folder / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")
