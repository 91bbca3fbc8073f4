"""BERT on SST-2 beside `transformers`, in float32: python -m benchmarks.bert [warm] [predict] [finetune]

"warm" is BERT-Base over the dev set, from texts to logits. The others time whole commands, from the start of
Python to the last file written. Each of those starts with an empty compilation cache.
"""

import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import DATA, ROOT, Contender, machine, race, report

BASE, TINY = "google-bert/bert-base-uncased", "google/bert_uncased_L-2_H-128_A-2"
TRAIN, DEV = DATA / "sst2" / "train.tsv", DATA / "sst2" / "dev.tsv"
BATCH_SIZE = 32


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [row["sentence"] for row in rows], [int(row["label"]) for row in rows]


def imported_base():
    from laminax.models import from_pretrained

    return from_pretrained(BASE, "classification", labels=["0", "1"])


def laminax_inference():
    import laminax
    from laminax.pipelines.encoders.packing import EncoderRunner

    laminax.tune_cpu()
    (model, tokenizer), (texts, _) = imported_base(), read(DEV)
    run = EncoderRunner(model, tokenizer)
    return lambda: run(tokenizer.encode_each(texts))


def transformers_inference():
    model, tokenizer = their_model(BASE)
    texts, _ = read(DEV)
    return lambda: their_logits(model, tokenizer, texts)


def their_model(name):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, attn_implementation="sdpa", dtype=torch.float32
    )
    return model, transformers.AutoTokenizer.from_pretrained(name)


def their_batch(rows):
    import torch

    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0}


def their_logits(model, tokenizer, texts):
    """Sorted by the number of tokens, with each batch padded to its own longest text."""
    import torch

    rows = tokenizer(texts, truncation=True, max_length=512)["input_ids"]
    order = torch.tensor([len(row) for row in rows]).argsort()
    with torch.inference_mode():
        model.eval()
        logits = [model(**their_batch([rows[at] for at in part])).logits for part in order.split(BATCH_SIZE)]
    return torch.cat(logits)[order.argsort()]


def their_predict(name, output):
    texts, labels = read(DEV)
    scores, predictions = their_logits(*their_model(name), texts).softmax(-1).max(-1)
    with open(output, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(zip(texts, labels, predictions.tolist(), scores.tolist(), strict=True))


def their_finetune(name, output):
    """A plain loop with fused AdamW, on batches of like lengths."""
    import torch
    import transformers

    (model, tokenizer), (texts, labels) = their_model(name), read(TRAIN)
    rows, labels = tokenizer(texts, truncation=True, max_length=512)["input_ids"], torch.tensor(labels)
    lengths = torch.tensor([len(row) for row in rows])
    pools = torch.randperm(len(rows)).split(50 * BATCH_SIZE)
    batches = [it for pool in pools for it in pool[lengths[pool].argsort()].split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(0.06 * len(batches)), len(batches))
    model.train()
    for index in torch.randperm(len(batches)):
        part = batches[index]
        model(**their_batch([rows[at] for at in part.tolist()]), labels=labels[part]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    texts, labels = read(DEV)
    is_right = their_logits(model, tokenizer, texts).argmax(-1) == torch.tensor(labels)
    model.save_pretrained(output)
    print(f"accuracy {is_right.float().mean():.4f}")


def race_commands(title, ours, theirs, n_rounds):
    """Each is a list of arguments, to which the path to write is added."""
    commands = {
        "laminax": ([sys.executable, "-m", "laminax", *ours], []),
        "transformers": (
            [os.environ.get("PEER_PYTHON", sys.executable), "-m", "benchmarks.bert", *theirs],
            [],
        ),
    }
    print(f"\n{title}")
    for _ in range(n_rounds):
        for name, (command, seconds) in commands.items():
            with tempfile.TemporaryDirectory() as scratch:
                output = Path(scratch, "run" if ours[0] == "finetune" else "scored.csv")
                environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/cache"}
                start = time.perf_counter()
                done = subprocess.run(
                    [*command, output], cwd=ROOT, env=environment, capture_output=True, text=True
                )
                seconds.append(time.perf_counter() - start)
            if done.returncode:
                raise SystemExit(f"{name} failed:\n{done.stderr}")
            accuracy = [line for line in done.stdout.splitlines() if line.startswith("accuracy")]
            print(f"  {name:26}{seconds[-1]:10.1f} s ", *accuracy, flush=True)
    mine, peer = (statistics.median(seconds) for _, seconds in commands.values())
    print(f"  {peer / mine:.2f}x transformers")


def main(*jobs):
    n_rounds = int(os.environ.get("ROUNDS", 3))
    print(machine())
    if "warm" in jobs:
        contenders = [
            Contender("laminax", laminax_inference),
            Contender("transformers, sorted", transformers_inference, needs_torch=True),
        ]
        report("BERT-Base over SST-2's 872 dev sentences, warm", race(contenders, n_rounds))
    if "predict" in jobs:
        from laminax.models import save_pretrained

        with tempfile.TemporaryDirectory() as folder:
            save_pretrained(*imported_base(), folder)
            ours = ["predict", folder, DEV, "--text", "sentence", "--output"]
            race_commands("The same as a whole command", ours, ["--peer", "predict", folder], n_rounds)
    if "finetune" in jobs:
        ours = ["finetune", TINY, "--train", TRAIN, "--eval", DEV, "--text", "sentence", "--epochs", "1"]
        title = "An epoch of SST-2 with two layers of width 128, as a whole command"
        race_commands(title, [*ours, "--output-dir"], ["--peer", "finetune", TINY], n_rounds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peer"]:
        {"predict": their_predict, "finetune": their_finetune}[sys.argv[2]](*sys.argv[3:])
    else:
        main(*sys.argv[1:] or ("warm", "predict", "finetune"))
