"""`images_small` from a folder to predictions. Each class is a colour, so the right answers are known."""

import csv
import json
import shutil
import signal

import numpy as np
import pytest

from laminax import config, data, load, models, pipelines
from laminax.data.images import read_idx
from laminax.pipelines import plotting, training
from laminax.runs.record import ImageClasses
from laminax.runs.run import Run
from laminax.supervised import train
from tests.processes import output_of, sets, started, wait_until

Image = pytest.importorskip("PIL.Image")

COLOURS = {"$5 blue$": (20, 20, 230), "=green": (20, 230, 20), "red": (230, 20, 20)}
TINY = [
    "image_inputs.size=(4, 6)",
    "image_inputs.batch_size=8",
    "ResNet.widths=(8,)",
    "warmup_and_linear_decay.n_warmup_steps=0",
    "Adam.learning_rate=0.03",
    "STEPS=30",
]


def paint(folder, colour, count):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        noise = np.random.default_rng(number).integers(-20, 20, (8, 8, 3))
        Image.fromarray(np.uint8(noise + COLOURS[colour])).save(folder / f"{colour[1:3]}{number}.png")


def command(photos, run, *bindings):
    return "train", "images_small", "--data", photos, "--output-dir", run, *sets(*TINY, *bindings)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images") / "photos"
    for colour in COLOURS:
        paint(folder / colour, colour, 15)
    return folder


@pytest.fixture(scope="module")
def run(photos):
    with config.isolated():
        training.configure("images_small", [photos], TINY)
        train(photos.parent / "run")
    return photos.parent / "run"


def test_the_folder_decides_the_classes_and_the_run_keeps_them(run):
    assert Run.open(run).record.images == ImageClasses(list(COLOURS), data.ImageReader([4, 6], 3, "crop"))
    assert load(run).named_weights()["logits/kernel"].shape == (8, 3)


@pytest.mark.parametrize("model", ["ResNet", "ConvNet", "WideResnet"])
def test_check_gives_a_model_the_number_of_classes(model, photos):
    training.configure("images_small", [photos], [f"train.model=@{model}"])
    assert "[64, 3]" in str(training.check()).splitlines()[-2]


@pytest.mark.parametrize("binding", ["ResNet.n_classes=10", "train.model=@ResNet()"])
def test_a_model_with_another_number_of_classes_is_refused(binding, photos, tmp_path, laminax):
    printed = laminax(*command(photos, tmp_path / "run", binding), status=1)
    assert "The model scores 10 classes, but the images have 3" in printed
    assert not (tmp_path / "run").exists()


def test_a_model_function_that_gin_does_not_know_is_given_the_number_too(photos, tmp_path):
    def small(n_classes, mode):
        return models.ResNet(n_classes, widths=(2,), n_blocks=1, mode=mode)

    loop = train(tmp_path, small, inputs=data.image_inputs(photos, size=2), steps=0)
    assert loop.model.named_weights()["logits/bias"].shape == (3,)


def test_predict_writes_each_file_with_its_class_and_probability(run, tmp_path, laminax):
    paint(tmp_path / "new", "red", 65)  # One more than a batch.
    paint(tmp_path / "new/deeper", "=green", 1)
    (tmp_path / "new/notes.txt").write_text("no image")
    assert "Wrote 66 rows" in laminax("predict", run, tmp_path / "new", "--output", tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["file", "prediction", "score"]
    expected = [["deeper/gr0.png", "'=green"], *([f"ed{number}.png", "red"] for number in range(65))]
    assert [row[:2] for row in rows] == expected

    odds = np.exp(np.float64(load(run)(data.ImageReader((4, 6)).read(tmp_path / "new/ed64.png")[None])))[0]
    assert float(rows[-1][2]) == pytest.approx(odds[2] / odds.sum(), abs=1e-5)
    assert pipelines.predict(run, tmp_path / "new/deeper/gr0.png", tmp_path / "one.jsonl") == 1
    one = json.loads((tmp_path / "one.jsonl").read_text())
    assert (one["file"], one["prediction"]) == ("gr0.png", "=green")


def test_predict_names_a_damaged_image_or_a_flag_for_texts_and_writes_nothing(run, tmp_path, laminax):
    (tmp_path / "bad.png").write_bytes(b"no image")
    arguments = "predict", run, tmp_path, "--output", tmp_path / "out.csv"
    assert "bad.png cannot be read as an image" in laminax(*arguments, status=1)
    assert "reads images, so leave out --text" in laminax(*arguments, "--text", "a", status=1)
    assert not (tmp_path / "out.csv").exists()


def test_eval_reports_each_class_of_the_held_out_images_even_after_they_move(run, photos, tmp_path, laminax):
    printed = laminax("eval", run)
    assert "red               1.0000  1.0000  1.0000        3\n" in printed
    assert "accuracy 1.0000\n" in printed
    assert "Images: 9 held out of 45." in printed
    assert laminax("eval", run, "--data", shutil.copytree(photos, tmp_path / "moved")) == printed
    assert "macro average     1.0000  1.0000  1.0000       45\n" in laminax("eval", run, "--whole")


def test_eval_scores_all_of_another_folder_whose_classes_are_a_subset(run, tmp_path, laminax):
    paint(tmp_path / "red", "red", 7)
    paint(tmp_path / "red", "=green", 3)
    found = pipelines.evaluate(run, tmp_path)
    assert found["accuracy"] == pytest.approx(0.7)
    assert found.classified.confusion_matrix().tolist() == [[0, 0, 0], [0, 0, 0], [0, 3, 7]]
    assert found.classified.scores().classes["red"] == pytest.approx((1, 0.7, 14 / 17, 10))

    paint(tmp_path / "Red", "red", 1)
    assert "classes that training does not: Red" in laminax("eval", run, "--data", tmp_path, status=1)


def test_plot_draws_the_confusion_matrix_unless_the_images_are_gone(run, tmp_path, laminax):
    assert "Drew loss, accuracy, confusion matrix in" in laminax("plot", run, "--output", tmp_path / "a.png")
    written = shutil.copytree(run, tmp_path / "run") / "config.gin"
    written.write_text(written.read_text().replace("/photos", "/gone"))
    printed = laminax("plot", tmp_path / "run")
    assert "Drew loss, accuracy in" in printed
    assert "confusion matrix is left out" in printed
    assert Image.open(tmp_path / "a.png").height > 2 * Image.open(tmp_path / "run/curves.png").height


def test_the_matrix_has_a_row_for_each_true_class():
    axes = pytest.importorskip("matplotlib.figure").Figure().add_subplot()
    classified = pipelines.images.Classified(["a", "b"], np.array([0, 0, 0, 1]), np.array([0, 1, 1, 1]))
    plotting._draw_confusion_matrix(axes, classified)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("predicted", "true")
    assert {it.get_position(): it.get_text() for it in axes.texts} == {(0, 0): "1", (1, 0): "2", (1, 1): "1"}


def test_a_changed_image_is_reported_and_a_changed_class_is_refused(run, photos, tmp_path, laminax):
    photos = shutil.copytree(photos, tmp_path / "photos")
    run = shutil.copytree(run, photos / "run")  # Neither its plot nor a table is a change.
    shutil.copy(photos / "red/ed0.png", run / "curves.png")
    (photos / "predictions.csv").touch()
    assert "differs from the data" not in laminax(*command(photos, run))
    shutil.copy(photos / "red/ed0.png", photos / "red/ed9.png")
    assert f"{photos} differs from the data that the run was trained on" in laminax(*command(photos, run))
    (photos / "red").rename(photos / "scarlet")
    assert "They differ in: red, scarlet." in laminax(*command(photos, run, "train.steps=31"), status=1)


def test_sweeping_adams_rate_gives_three_different_runs_and_one_table(photos, tmp_path, laminax):
    tiny = sets(*(it for it in TINY if not it.startswith("Adam")), "STEPS=4")
    arguments = "--data", photos, "--output-dir", tmp_path, "--sweep", "Adam.learning_rate=[1e-3, 3e-3, 1e-2]"
    printed = laminax("train", "images_small", *tiny, *arguments)
    assert "WARNING" not in printed
    rows = list(csv.DictReader((tmp_path / "comparison.csv").read_text().splitlines()))
    assert [row["Adam.learning_rate"] for row in rows] == ["0.001", "0.003", "0.01"]
    assert len({row["last_loss"] for row in rows}) == 3
    for row in rows:
        rates = [
            it["learning_rate"] for it in Run(tmp_path / row["run"]).folder.lines() if "learning_rate" in it
        ]
        assert rates == pytest.approx(float(row["Adam.learning_rate"]) * np.array([1, 0.25]))
        assert printed.count(f"\n{row['run']} ") == 1


@pytest.mark.slow
def test_a_run_with_augmentation_that_is_killed_ends_with_the_same_bits(photos, tmp_path):
    def start(name, *bindings):
        longer = "STEPS=600", "train.eval_frequency=50", "train.log_frequency=50"
        return started("laminax", *command(photos, tmp_path / name, *longer, *bindings))

    with start("killed") as process:
        wait_until((tmp_path / "killed/checkpoints/step_00000100").exists, process)
        process.send_signal(signal.SIGKILL)
        output_of(process, -signal.SIGKILL)
    assert max(Run(tmp_path / "killed").store.steps()) < 600
    for name, bindings in {"killed": [], "alone": [], "plain": ["image_inputs.augment=None"]}.items():
        with start(name, *bindings) as process:
            output_of(process)
    killed, alone, plain = (
        {path: it.tobytes() for path, it in (saved.weights | saved.state).items()}
        for saved in (Run(tmp_path / name).read(600) for name in ("killed", "alone", "plain"))
    )
    assert killed == alone != plain


@pytest.mark.slow
def test_images_small_reads_97_percent_of_held_out_digits(shared_data, tmp_path, laminax):
    pixels, digits = (
        read_idx(shared_data / f"mnist/t10k-{it}-ubyte.gz") for it in ("images-idx3", "labels-idx1")
    )
    for number, (image, digit) in enumerate(zip(pixels, digits, strict=True)):
        (tmp_path / f"digits/{digit}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"digits/{digit}/{number}.png")
    laminax("train", "images_small", "--data", tmp_path / "digits", "--output-dir", tmp_path / "run")
    laminax("predict", tmp_path / "run", tmp_path / "digits", "--output", tmp_path / "out.csv")
    held_out = {f"{it.parent.name}/{it.name}" for it in data.image_inputs(tmp_path / "digits").eval_files}
    rows = [
        it for it in csv.DictReader((tmp_path / "out.csv").read_text().splitlines()) if it["file"] in held_out
    ]
    accuracy = np.mean([row["file"][0] == row["prediction"] for row in rows])
    assert len(rows) > 1990
    assert accuracy >= 0.97
    assert f"accuracy {accuracy:.4f}" in laminax("eval", tmp_path / "run")


def test_scoring_images_that_were_trained_on_is_pointed_out(run, photos, tmp_path, caplog):
    pipelines.evaluate(run)
    assert "flatters" not in caplog.text
    paint(shutil.copytree(photos, tmp_path / "more") / "red", "red", 16)
    pipelines.evaluate(run, tmp_path / "more")
    assert "trained on 36 of the 46 images" in caplog.text


def test_a_runs_name_is_no_markup_in_the_legend(run, tmp_path):
    pytest.importorskip("matplotlib")
    copy = shutil.copytree(run, tmp_path / "_a$_$b")
    assert pipelines.plot([copy], tmp_path / "plot.png", metrics=["loss"]) == ["loss"]
