import io
import itertools
import os
import random
import struct
import sys
import tracemalloc
import zlib
from collections import Counter

import numpy as np
import pytest

from laminax import config, data
from laminax.errors import ConfigError, DataError, MissingExtraError

Image = pytest.importorskip("PIL.Image")


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, size, **options):
        (tmp_path / "a.png").write_bytes(content)
        return np.rint(255 * data.ImageReader(size, **options).read(tmp_path / "a.png")).astype(int)

    return read


def make_folder(folder, counts, start=0):
    """Each image is one shade of grey, which is its number."""
    shades = itertools.count(start)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for shade in itertools.islice(shades, count):
            Image.new("L", (6, 4), shade).save(folder / name / f"{shade}.png")
    return folder


def shades_and_labels(batches):
    return [
        (round(255 * float(image[0, 0, 0])), int(label))
        for batch in batches
        for image, label, weight in zip(*batch, strict=True)
        if weight
    ]


def palette():
    image = Image.new("P", (1, 1), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


COLOURS = {
    "rgb": (encoded(Image.new("RGB", (1, 1), (10, 200, 30))), [10, 200, 30]),
    "grey": (encoded(Image.new("L", (1, 1), 77)), [77] * 3),
    "one bit": (encoded(Image.new("1", (1, 1), 1)), [255] * 3),
    "16 bits": (encoded(np.uint16([[100 * 257]])), [100] * 3),
    "16-bit tiff": (encoded(np.array([[100 * 257 + 9]], ">u2"), "TIFF"), [100] * 3),
    "16-bit pgm": (b"P5 1 1 65535\n" + struct.pack(">H", 100 * 257), [100] * 3),
    "floats": (encoded(np.float32([[0.2]]), "TIFF"), [51] * 3),
    "palette": (encoded(palette()), [10, 200, 30]),
    "gif": (encoded(palette(), "GIF"), [10, 200, 30]),
    "transparent palette": (encoded(palette(), transparency=1), [255] * 3),
    "transparent colour": (encoded(Image.new("RGB", (1, 1)), transparency=(0, 0, 0)), [255] * 3),
    "alpha": (encoded(Image.new("RGBA", (1, 1), (255, 0, 0, 51))), [255, 204, 204]),
    "grey alpha": (encoded(Image.new("LA", (1, 1), (0, 51))), [204] * 3),
    "cmyk": (encoded(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"), [0, 255, 255]),
    "webp": (encoded(Image.new("RGB", (1, 1), (10, 200, 30)), "WEBP", lossless=True), [10, 200, 30]),
}


@pytest.mark.parametrize("name", COLOURS)
def test_every_kind_of_pixel_gives_its_colour(read, name):
    content, colour = COLOURS[name]
    assert read(content, 1).tolist() == [[colour]]
    assert read(content, 1, channels=1).tolist() == [[[round(np.dot(colour, [0.299, 0.587, 0.114]))]]]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize(
    "orientation, upright",
    [
        (1, [[0, 80], [160, 240]]),
        (2, [[80, 0], [240, 160]]),
        (6, [[160, 0], [240, 80]]),
        (8, [[80, 240], [0, 160]]),
    ],
)
def test_an_image_is_turned_as_its_exif_says(read, kind, orientation, upright):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.kron(np.uint8([[0, 80], [160, 240]]), np.ones((64, 64), np.uint8))
    pixels = read(encoded(stored, kind, exif=exif.tobytes()), 8, channels=1)
    np.testing.assert_allclose(pixels[::7, ::7, 0], upright, atol=2)


def test_each_way_to_resize(read):
    wide = encoded(np.uint8([[10, 20, 30, 40], [10, 20, 30, 40]]))
    assert read(wide, 2, channels=1)[..., 0].tolist() == [[20, 30]] * 2
    assert read(wide, 4, channels=1, resize="pad")[:, 3, 0].tolist() == [0, 40, 40, 0]
    assert read(wide, (3, 4), channels=1, resize="stretch")[..., 0].tolist() == [[10, 20, 30, 40]] * 3
    thin = encoded(np.full((1, 500), 9, np.uint8))
    assert read(thin, 3, channels=1, resize="pad")[:, 1, 0].tolist() == [0, 9, 0]


def png_that_declares(side):
    header = b"IHDR" + struct.pack(">II5B", side, side, 8, 0, 0, 0, 0)
    sound = COLOURS["grey"][0]
    return sound[:12] + header + struct.pack(">I", zlib.crc32(header)) + sound[33:]


NOISE = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "damaged"),
        (b"<html>Not found</html>", "another format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "another format"),
        (encoded(NOISE)[:1500], "truncated"),
        (encoded(NOISE, "JPEG")[:900], "truncated"),
        (encoded(np.float32([[-3, 900]]), "TIFF"), "from -3.0 to 900.0"),
        *(
            (png_that_declares(side), "over the limit of 80,000,000 pixels")
            for side in (9000, 12_000, 60_000)
        ),
    ],
    ids=range(9),
)
def test_a_bad_image_is_named(read, content, message):
    with pytest.raises(DataError, match=rf"a\.png .*{message}"):
        read(content, 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP"])
def test_a_randomly_damaged_image_is_read_or_named(read, kind):
    rng, sound, n_refused = random.Random(kind), encoded(NOISE[:8, :8], kind), 0
    for _ in range(40):
        at = rng.randrange(len(sound))
        content = sound[:at] + rng.choice([b"", rng.randbytes(1) + sound[at + 1 :]])
        try:
            assert read(content, 4).shape == (4, 4, 3)
        except DataError as error:
            n_refused += 1
            assert "a.png" in str(error)
    assert 0 < n_refused < 40


def test_an_unlabelled_folder_is_listed_and_read_in_order(tmp_path, caplog):
    make_folder(tmp_path, {"b": 3, "a/deep": 1, ".cache": 1, "__MACOSX": 1}, start=8)
    for stray in ["notes.txt", "Thumbs.db", "b/._8.png", "b/phone.HEIC"]:
        (tmp_path / stray).write_text("x")
    (tmp_path / "b/up").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.png")
    files = data.list_images(tmp_path)
    assert files == [tmp_path / name for name in ["a/deep/11.png", "b/8.png", "b/9.png", "b/10.png"]]
    assert "1 .heic" in caplog.text and data.list_images(files[0]) == files[:1]
    batches = list(data.ImageReader((2, 3)).batches(files, 3))
    assert [(part, x.shape, x.dtype) for part, x in batches] == [
        (files[:3], (3, 2, 3, 3), np.float32),
        (files[3:], (1, 2, 3, 3), np.float32),
    ]
    np.testing.assert_allclose(batches[0][1][:, 0, 0, 0], np.array([11, 8, 9]) / 255, rtol=1e-6)


def test_each_image_is_either_held_out_or_seen_once_an_epoch(tmp_path):
    inputs = data.image_inputs(make_folder(tmp_path, {"10": 10, "2": 20}), size=4, batch_size=4)
    assert inputs.labels == ("2", "10")
    evaluation = list(inputs.eval_stream())
    for batch in [*evaluation, next(inputs.train_stream())]:
        assert [(x.shape, x.dtype) for x in batch] == [((4, 4, 4, 3), "f"), ((4,), "i"), ((4,), "f")]
    held, trained = (
        shades_and_labels(evaluation),
        shades_and_labels(itertools.islice(inputs.train_stream(), 12)),
    )
    assert Counter(label for _, label in held) == {0: 4, 1: 2}
    assert sorted(held + trained[:24]) == [(shade, int(shade < 10)) for shade in range(30)]
    assert sorted(trained[24:]) == sorted(trained[:24]) and trained[24:] != trained[:24]
    assert [int(file.stem) for file in inputs.eval_files] == [shade for shade, _ in held]


def test_the_held_out_files_do_not_depend_on_the_seed_or_the_folders_place(tmp_path):
    first, second = (
        data.image_inputs(make_folder(tmp_path / name, {"a": 20, "b": 20}), seed=seed)
        for seed, name in enumerate(["here", "there"])
    )
    assert [file.name for file in first.eval_files] == [file.name for file in second.eval_files]
    assert shades_and_labels([next(first.train_stream())]) != shades_and_labels([next(second.train_stream())])


def test_folders_for_training_and_evaluation_are_not_classes(tmp_path, caplog):
    make_folder(tmp_path, {"Train/a": 1, "Train/b": 1, "val/b": 2, "test/a": 1})
    inputs = data.image_inputs(tmp_path, batch_size=2)
    assert inputs.labels == ("a", "b") and "not used: test" in caplog.text
    assert sorted(shades_and_labels([next(inputs.train_stream())])) == [(0, 0), (1, 1)]
    assert sorted(shades_and_labels(inputs.eval_stream())) == [(2, 1), (3, 1)]


def test_a_class_may_be_called_train(tmp_path):
    assert data.image_inputs(make_folder(tmp_path, {"train": 2, "bus": 2})).labels == ("bus", "train")


def test_another_folder_is_evaluated_whole_under_the_labels_of_training(tmp_path):
    make_folder(tmp_path, {"cafe\u0301": 2})
    inputs = data.image_inputs(tmp_path, labels=["tea", "caf\u00e9"], evaluate_whole=True)
    assert sorted(shades_and_labels(inputs.eval_stream())) == [(0, 1), (1, 1)]


def test_what_is_left_out_is_told(tmp_path, caplog):
    make_folder(tmp_path, {"a": 2, "rare": 1})
    Image.new("L", (1, 1)).save(tmp_path / "cover.png")
    assert data.image_inputs(tmp_path).labels == ("a", "rare")
    assert "skipped: cover.png" in caplog.text and "not evaluated: rare" in caplog.text


@pytest.mark.parametrize(
    "counts, options, kind, message",
    [
        ({"a": 0}, {}, DataError, "holds no PNG"),
        ({"": 2}, {}, DataError, "Put each class in a folder of its own"),
        ({"all/a": 2, "all/b": 2}, {}, DataError, "two or more different classes, got: all"),
        ({"a": 1, "b": 1}, {}, DataError, "none can be held out"),
        (
            {"train/cat": 1, "train/dog": 1, "val/cats": 1},
            {},
            DataError,
            'training does not: cats.*mean "?cat',
        ),
        ({}, {}, DataError, "is not a folder"),
        ({}, {"size": 0}, ConfigError, "height to be a whole number"),
        ({}, {"size": (8, 8, 3)}, ConfigError, r"one number or \(height, width\)"),
        ({}, {"channels": 4}, ConfigError, "got 4"),
        ({}, {"resize": "fit"}, ConfigError, "got 'fit'"),
        ({}, {"held_out": 20}, ConfigError, "held_out to be a number above 0 and below 1"),
    ],
)
def test_a_folder_or_setting_that_cannot_serve_says_why(tmp_path, counts, options, kind, message):
    with pytest.raises(kind, match=message):
        data.image_inputs(make_folder(tmp_path / "images", counts), **options)


def test_a_file_with_a_bad_header_is_named_before_training(tmp_path):
    (make_folder(tmp_path, {"a": 2, "b": 2}) / "b/gone.jpg").symlink_to(tmp_path / "nothing")
    with pytest.raises(DataError, match=r"gone\.jpg cannot be read"):
        data.image_inputs(tmp_path)


def test_without_pillow_the_extra_is_named(tmp_path, monkeypatch):
    make_folder(tmp_path, {"a": 2, "b": 2})
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(MissingExtraError, match=r"laminax\[images\]"):
        data.image_inputs(tmp_path)


def test_augmented_training_resumes_exactly_and_evaluation_is_not_augmented(tmp_path):
    make_folder(tmp_path, {"a": 5, "b": 5}, start=100)
    bindings = ["image_inputs.augment = @ImageAugmentation()", "ImageAugmentation.brightness = 0.5"]
    config.parse(None, bindings)
    inputs = data.image_inputs(tmp_path, size=2, batch_size=3)
    stream = inputs.train_stream()
    before = [next(stream)[0] for _ in range(4)]
    resumed = data.image_inputs(tmp_path, size=2, batch_size=3).train_stream()
    resumed.set_state(stream.get_state())
    for _ in range(4):
        assert next(resumed)[0].tobytes() == next(stream)[0].tobytes()
    assert len(np.unique(before)) == 12  # Eight files, so each epoch has new draws.
    for plain in (inputs.eval_stream(), itertools.islice(inputs.train_eval_stream(), 4)):
        assert all(100 <= shade < 110 for shade, _ in shades_and_labels(plain))


def test_memory_does_not_grow_past_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(data.image_folders, "_CACHE_BYTES", 200_000)
    inputs = data.image_inputs(make_folder(tmp_path, {"a": 100, "b": 100}), size=128, batch_size=1)
    tracemalloc.start()
    n_images = sum(len(images) for images, _, _ in itertools.islice(inputs.train_stream(), 160))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert n_images == 160 and peak < 2_000_000  # They would take 7.8 MB as bytes.


def augmented(image, **limits):
    augment = data.ImageAugmentation(**limits)
    return np.stack([augment(image, np.random.default_rng(seed)) for seed in range(200)])


def test_flipping_mirrors_about_half_of_the_images_and_the_default_changes_none():
    image = np.float32(NOISE[:3, :4] / 255)
    assert (augmented(image) == image).all()
    kinds = Counter(it.tobytes() for it in augmented(image, flip=True))
    assert set(kinds) == {image.tobytes(), image[:, ::-1].tobytes()} and min(kinds.values()) > 75


@pytest.mark.parametrize(
    "limits, reach",
    [
        ({"shift": 0.1}, {"down": (-4.1, 4.1), "right": (3.9, 16.1)}),
        ({"rotation": 30}, {"distance": (10, 10), "down": (-5, 5)}),
        ({"zoom": 0.3}, {"down": (0, 0), "right": (7, 13)}),
    ],
)
def test_a_spot_moves_as_far_as_the_limit_allows(limits, reach):
    down, right = np.mgrid[-20:21, -30:31]
    spot = np.exp(-(down**2 + (right - 10) ** 2) / 8)  # Ten pixels to the right of the centre.
    moved = augmented(spot[..., None], **limits)[..., 0]
    y, x = ((moved * axis).sum((1, 2)) / moved.sum((1, 2)) for axis in (down, right))
    found = {"down": y, "right": x, "distance": np.hypot(y, x)}
    for name, ends in reach.items():
        np.testing.assert_allclose([found[name].min(), found[name].max()], ends, atol=0.2)


def test_brightness_scales_the_pixels_and_contrast_their_distance_from_the_mean():
    image = np.float32([[[0.2], [0.6]]])
    dark, light = augmented(image, brightness=0.5).reshape(-1, 2).T
    np.testing.assert_allclose(light, 3 * dark, rtol=1e-5)
    np.testing.assert_allclose([dark.min(), dark.max()], [0.1, 0.3], atol=0.005)
    dark, light = augmented(image, contrast=0.5).reshape(-1, 2).T
    np.testing.assert_allclose(dark + light, 0.8, rtol=1e-5)
    np.testing.assert_allclose([light.min(), light.max()], [0.5, 0.7], atol=0.005)
    assert augmented(np.ones((1, 1, 1)), brightness=0.5).max() == 1


def test_augmentation_refuses_what_it_would_spoil():
    with pytest.raises(ConfigError, match="shift to be a number of at least 0 and below 1, got 4"):
        data.ImageAugmentation(shift=4)
    for image in [np.full((2, 2, 1), 255), np.zeros((5, 2, 2, 1))]:
        with pytest.raises(DataError, match="needs one image"):
            augmented(image)
