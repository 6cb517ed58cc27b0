import sys

import numpy as np
import pytest
import torch

from qcore import limits
from qcore.builtin.readers.images import ImageOptions
from qcore.errors import InputError
from qcore.execute.reading import read_samples
from qcore.graph.operation import ValueType

Image = pytest.importorskip("PIL.Image")

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
NCHW = ("batch", 3, 6, 8)


@pytest.fixture
def read(model, tmp_path):
    def first_feed(kind=NCHW, **options):
        return read_samples(tmp_path, model(x=kind), images=ImageOptions(**options))[0]["x"].numpy()

    return first_feed


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("a.JPG", "RGB", (200, 100, 50), (200, 100, 50)),
        ("a.jpeg", "CMYK", (55, 155, 205, 0), (200, 100, 50)),
        ("写真.webp", "RGB", (200, 100, 50), (200, 100, 50)),
        ("a.bmp", "P", (200, 100, 50), (200, 100, 50)),
        ("a.png", "RGBA", (200, 100, 50, 128), (200, 100, 50)),
        ("a.png", "LA", (90, 128), (90, 90, 90)),
        ("a.png", "1", 1, (255, 255, 255)),
        ("a.png", "I;16", 90 * 257, (90, 90, 90)),
        ("a.TIFF", "I;16B", 90 * 257, (90, 90, 90)),
        ("a.tif", "F", 0.2, (51, 51, 51)),
    ],
)
@pytest.mark.parametrize("resize", ["crop", "letterbox"])
def test_every_format_and_mode_gives_its_colour(read, tmp_path, name, mode, colour, expected, resize):
    Image.new(mode, (16, 12), colour).save(tmp_path / name)
    np.testing.assert_allclose(read(resize=resize)[0, :, 3, 3] * 255, expected, atol=3)


@pytest.mark.usefixtures("photo")
def test_layout_and_type_come_from_the_model_and_the_right_size_is_not_resized(read):
    scaled = np.float32(PIXELS) / 255
    np.testing.assert_array_equal(read()[0], scaled.transpose(2, 0, 1))
    np.testing.assert_array_equal(read((3, 6, 8)), scaled.transpose(2, 0, 1))
    np.testing.assert_array_equal(read((1, "h", "w", 3))[0], scaled)
    np.testing.assert_array_equal(read(ValueType(torch.uint8, (1, 6, 8, 3)))[0], PIXELS, strict=True)
    for grey in [("n", 1, 6, 8), ("n", 6, 8, 1), ("n", 6, 8)]:
        np.testing.assert_allclose(read(grey).reshape(6, 8), scaled @ [0.299, 0.587, 0.114], atol=1 / 255)


@pytest.mark.usefixtures("photo")
def test_normalization_follows_the_swap_to_bgr_and_is_reported(model, tmp_path):
    options = ImageOptions(mean=(0.1, 0.2, 0.3), std=(0.5,), bgr=True)
    samples = read_samples(tmp_path, model(x=(1, 6, 8, 3)), images=options)
    np.testing.assert_allclose(samples[0]["x"][0], (PIXELS[..., ::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5, atol=1e-6)
    assert samples.notes == ["images: BGR, NHWC, crop to 6×8, pixels in 0..1, mean 0.1,0.2,0.3, std 0.5"]


def test_exif_rotation_is_applied(read, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read(ValueType(torch.uint8, (1, 6, 8, 3)))[0], PIXELS)


def test_the_three_ways_to_resize(read, tmp_path):
    Image.fromarray(np.uint8([[0] * 8 + [255] * 16 + [0] * 8] * 8)).save(tmp_path / "wide.png")
    kind = ValueType(torch.uint8, (1, 1, 8, 8))
    crop, stretch, letterbox = (read(kind, resize=way)[0, 0] for way in ("crop", "stretch", "letterbox"))
    assert (crop == 255).all()
    assert stretch[0, [0, 4, 7]].tolist() == [0, 255, 0]
    assert letterbox[:, 4].tolist() == [114] * 3 + [255] * 2 + [114] * 3


@pytest.mark.usefixtures("photo")
def test_open_sizes_come_from_the_input_shape_or_the_aspect(read, tmp_path):
    assert read(("n", 3, 12, "w")).shape == (1, 3, 12, 16)
    Image.new("RGB", (5, 5)).save(tmp_path / "small.png")
    for shape in [(4, 10), (3, 4, 10), (1, 3, 4, 10)]:
        assert read(("n", "c", "h", "w"), input_shape=shape).shape == (2, 3, 4, 10)
    assert read(("n", "h", "w", "c"), input_shape=(9, 10, 3)).shape == (2, 9, 10, 3)
    with pytest.raises(InputError, match="--input-shape"):
        read(("n", 3, "h", "w"))


def test_a_limit_spreads_over_classes_and_unreadable_images_are_named(model, tmp_path):
    for label in range(4):
        (folder := tmp_path / f"class {label}").mkdir()
        for index in range(5):
            Image.new("L", (2, 2), label).save(folder / f"{index}.png")
        for junk in (".DS_Store", "._0.png", "labels.txt"):
            (folder / junk).write_text("junk")
    (folder / "3.png").write_bytes((folder / "3.png").read_bytes()[:45])
    graph = model(x=ValueType(torch.uint8, ("batch", 1, 2, 2)))
    samples = read_samples(tmp_path, graph)
    assert (samples.sizes, len(samples.sources)) == ([8, 8, 3], 20)
    assert f'skipped 1 unreadable image: "{tmp_path / "class 3" / "3.png"}"' in samples.notes
    assert read_samples(tmp_path, graph, limit=4)[0]["x"].unique().tolist() == [0, 1, 2, 3]
    assert read_samples(tmp_path, graph, limit=18).size == 18


@pytest.mark.usefixtures("photo")
@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (NCHW, {"mean": (0.1, 0.2)}, "has 2 values"),
        (NCHW, {"std": (0,)}, "above zero"),
        (NCHW, {"mean": (123, 117, 104), "std": (58,)}, "divide them by 255"),
        (NCHW, {"resize": "leterbox"}, 'did you mean "letterbox"'),
        (NCHW, {"input_shape": (7, 7)}, "does not fit"),
        (ValueType(torch.uint8, NCHW), {"mean": 0.5}, "raw pixels"),
        (("batch", 10), {}, "not an image"),
        (("batch", 16, 8, 8), {}, "no axis of 1, 3 or 4 channels"),
    ],
)
def test_options_that_do_not_fit_are_refused(read, kind, options, message):
    with pytest.raises(InputError, match=message):
        read(kind, **options)


def test_options_without_images_are_refused(model, tmp_path):
    np.save(tmp_path / "data", x := np.zeros((1, 3, 6, 8)))
    for data in (x, [x], tmp_path, tmp_path / "data.npy"):
        with pytest.raises(InputError, match="only to an image folder"):
            read_samples(data, model(x=NCHW), images=ImageOptions(bgr=True))


@pytest.mark.parametrize(("content", "message"), [("junk", "no image"), ("version https://git-lfs", "LFS pointer")])
def test_a_folder_without_a_readable_image_is_refused(read, tmp_path, content, message):
    (tmp_path / "a.jpg").write_text(content)
    with pytest.raises(InputError, match=message):
        read()


@pytest.mark.usefixtures("photo")
def test_an_image_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", limits.Limit("pixels", 40))
    with pytest.raises(InputError, match=r"photo\.png.* has 48 pixels"):
        read()


def test_a_folder_of_images_and_arrays_goes_by_their_numbers_or_by_the_options(model, tmp_path):
    graph = model(x=NCHW)
    Image.fromarray(PIXELS).save(tmp_path / "plot.png")
    np.savez(tmp_path / "feed", np.zeros((5, 3, 6, 8), np.float32))
    assert read_samples(tmp_path, graph).size == 5
    assert read_samples(tmp_path, graph, images=ImageOptions(bgr=True)).size == 1
    assert read_samples(tmp_path, graph, reader="images").size == 1
    Image.fromarray(PIXELS).save(tmp_path / "photo.png")
    assert read_samples(tmp_path, graph).size == 2
    assert read_samples(tmp_path, graph, reader="arrays").size == 5


@pytest.mark.parametrize("ending", [".avif", ".HEIC"])
def test_phone_photos_are_read(model, tmp_path, ending):
    pytest.importorskip("pillow_heif").register_heif_opener()
    if ending.lower() not in Image.registered_extensions():
        pytest.skip("this Pillow has no AVIF")
    for name in ("a.png", f"b{ending}", f"c{ending}"):
        Image.new("RGB", (64, 48), (200, 100, 50)).save(tmp_path / name)
    (feed,) = read_samples(tmp_path, model(x=NCHW))
    np.testing.assert_allclose(feed["x"][:, :, 3, 3] * 255, [[200, 100, 50]] * 3, atol=4)


@pytest.mark.usefixtures("photo")
def test_photos_without_their_decoder_are_counted_with_its_package(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "registered_extensions", lambda: {".png": "PNG"})
    for index in range(50):
        (tmp_path / f"{index}.heic").write_bytes(b"a photo")
    for limit in (None, 1):
        samples = read_samples(tmp_path, model(x=NCHW), limit=limit)
        assert samples.size == 1
        assert samples.notes[1] == 'skipped 50 images, which need a decoder for HEIC: "pip install pillow-heif"'
    (tmp_path / "photo.png").unlink()
    with pytest.raises(InputError, match="pillow-heif"):
        read_samples(tmp_path, model(x=NCHW))


@pytest.mark.usefixtures("photo")
def test_files_of_an_unknown_kind_are_noted_if_they_outnumber_the_images(model, tmp_path):
    (tmp_path / "photo.txt").write_text("its label")
    assert len(read_samples(tmp_path, model(x=NCHW)).notes) == 1
    for index in range(50):
        (tmp_path / f"{index}.DNG").write_bytes(b"a raw photo")
    assert 'not the 50 that end in ".dng"' in read_samples(tmp_path, model(x=NCHW)).notes[0]


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.float32([[0, 255]]), r"float pixels in 0\.\.255, where 0 is black and 1 white"),
        (np.float32([[-1, 1]]), r"float pixels in -1\.\.1"),
        (np.int32([[0, 1 << 20]]), "65535 white"),
    ],
)
def test_pixels_far_past_black_or_white_are_refused(read, tmp_path, pixels, message):
    Image.fromarray(pixels).save(tmp_path / "scan.tif")
    with pytest.raises(InputError, match=rf"scan\.tif.*{message}"):
        read()


def test_a_little_overshoot_is_clipped_and_bytes_in_a_deep_image_are_noted(model, tmp_path):
    graph = model(x=(1, 1, 1, 3))
    Image.fromarray(np.float32([[-0.02, 0.5, 1.03]])).save(tmp_path / "scan.tif")
    assert read_samples(tmp_path, graph)[0]["x"].flatten().tolist() == [0, 0.5, 1]
    Image.fromarray(np.int32([[0, 128, 255]])).save(tmp_path / "scan.tif")
    assert "almost black" in read_samples(tmp_path, graph).notes[-1]


@pytest.mark.parametrize("declared", [(3, 6, 8), (4, 6, 8), (6, 8, 3), (6, 8, 1), ("channels", 6, 8)])
def test_a_model_without_a_batch_axis_counts_images(model, tmp_path, declared):
    for index in range(5):
        Image.new("RGB", (8, 6), (index, 0, 0)).save(tmp_path / f"{index}.png")
    samples = read_samples(tmp_path, model(x=declared), limit=2)
    shape = tuple(3 if dim == "channels" else dim for dim in declared)
    assert (samples.size, [feed["x"].shape for feed in samples]) == (2, [shape] * 2)
