"""Images with high bit depths, bands or pages are converted to 8 bits, and unsupported ones are named."""

import json

import numpy as np
import pytest
import tifffile
from datasets.io.high_bit_depth import (
    HEIGHT,
    OBJECT,
    WIDTH,
    YOLO_ROW,
    create_scene,
    get_findings,
    load_pixels,
    measure_object_contrast,
    read_directory,
    write_dataset,
)
from PIL import Image, ImageOps
from pydantic import ValidationError

from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.study.reading import Read


def create_thermal_frames(count=3, dtype=np.uint16):
    return [create_scene(seed, 7000, 8000, dtype) for seed in range(count)]


def get_range(dataset):
    (value_range,) = dataset.images["pixel_range"].drop_nulls().unique()
    return json.loads(value_range)


def get_error_kinds(dataset):
    return {finding.kind for finding in get_findings(dataset)}


@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "high", "options"),
    [
        ("tiff", np.uint16, 7000, 8000, {}),
        ("tiff", np.uint16, 7000, 8000, {"byteorder": ">", "compression": "lzw", "tile": (16, 16)}),
        ("tiff", np.uint16, 0, 4095, {"bigtiff": True}),
        ("tiff", np.int8, -100, 100, {}),
        ("tiff", np.int16, -1000, 400, {}),
        ("tiff", np.int32, 0, 200_000, {}),
        ("tiff", np.uint32, 3e9, 4e9, {}),
        ("tiff", np.float16, 0, 1, {}),
        ("tiff", np.float32, -40, -10, {"compression": "zlib", "predictor": True}),
        ("tiff", np.float64, 1e-9, 3e-9, {}),
        ("png", np.uint16, 0, 4095, {}),
        ("png", np.uint16, 0, 200, {}),
        ("pgm", np.uint16, 7000, 8000, {}),
        ("jp2", np.uint16, 0, 4095, {}),
    ],
)
def test_objects_are_visible_at_every_bit_depth(tmp_path, suffix, dtype, low, high, options):
    arrays = [create_scene(seed, low, high, dtype) for seed in range(3)]
    dataset = read_directory(write_dataset(tmp_path / "data", arrays, suffix, **options))
    assert get_findings(dataset) == []
    assert dataset.images["width", "height"].unique().rows() == [(WIDTH, HEIGHT)]
    assert min(measure_object_contrast(pixels).min() for pixels in load_pixels(dataset)) > 140


def test_one_recorded_range_scales_all_images(tmp_path):
    arrays = [create_scene(0, 7000, 7500, np.uint16), create_scene(1, 7400, 8000, np.uint16)]
    dataset = read_directory(write_dataset(tmp_path / "data", arrays))
    low, high = get_range(dataset)
    (note,) = [finding for finding in dataset.findings if finding.kind == "pixel_range"]
    assert dataset.images["pixel_range"][0] in note.message
    for array, pixels in zip(arrays, load_pixels(dataset), strict=True):
        assert np.abs(np.interp(array, [low, high], [0, 255]) - pixels[..., 0]).max() <= 0.501


def test_the_recorded_range_reproduces_the_copies(tmp_path):
    directory = write_dataset(tmp_path / "data", [create_scene(0, 271.3, 305.7, np.float32)])
    estimated = read_directory(directory)
    explicit = read_directory(directory, pixel_range=get_range(estimated))
    assert explicit.images["converted_sha256"].to_list() == estimated.images["converted_sha256"].to_list()


def test_pixel_range_replaces_the_estimate(tmp_path):
    arrays = create_thermal_frames(1)
    (pixels,) = load_pixels(read_directory(write_dataset(tmp_path / "data", arrays), pixel_range=[6000, 8550]))
    assert np.abs((arrays[0] - 6000) / 10 - pixels[..., 0]).max() <= 0.501


@pytest.mark.parametrize(
    "keys", [{"pixel_range": [5, 5]}, {"pixel_range": [0, float("inf")]}, {"bands": [0]}, {"bands": [1, 2, 3, 4]}]
)
def test_invalid_keys_are_rejected(keys):
    with pytest.raises(ValidationError):
        Read(read="data", **keys)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((np.uint16, value) for value in (0, 16383, 65535)),
        *((np.float32, value) for value in (np.nan, np.inf, -np.inf, -9999, 1e10, np.finfo(np.float32).min)),
        (np.float64, np.finfo(np.float64).min),
    ],
)
@pytest.mark.parametrize("region", [np.s_[::7, ::9], np.s_[34:], np.s_[:, 5]], ids=["pixels", "area", "column"])
def test_hot_pixels_and_no_data_values_do_not_set_the_range(tmp_path, dtype, value, region):
    arrays = create_thermal_frames(dtype=dtype)
    for array in arrays:
        array[region] = value
    dataset = read_directory(write_dataset(tmp_path / "data", arrays))
    assert get_findings(dataset) == []
    assert get_range(dataset) == pytest.approx([7000, 8000], abs=260)


@pytest.mark.parametrize("seed", range(10))
def test_random_defects_leave_objects_visible(tmp_path, seed):
    rng = np.random.default_rng(seed)
    low = rng.uniform(2000, 20_000)
    arrays = [create_scene(seed + index, low, low + rng.uniform(300, 400), np.uint16) for index in range(4)]
    for array in arrays:
        is_defective = rng.random(array.shape) < 0.005
        array[is_defective] = rng.integers(0, 65536, is_defective.sum())
        array[: rng.integers(8)] = 0
        array[-2:] = 65535
    dataset = read_directory(write_dataset(tmp_path / "data", arrays))
    assert min(measure_object_contrast(pixels).min() for pixels in load_pixels(dataset)) > 60


def test_a_corrupt_frame_does_not_set_the_range(tmp_path):
    noise = np.random.default_rng(0).integers(0, 65536, (HEIGHT, WIDTH), np.uint16)
    dataset = read_directory(write_dataset(tmp_path / "data", [*create_thermal_frames(9), noise]))
    assert get_range(dataset) == pytest.approx([7000, 8000], abs=260)


def test_a_declared_no_data_value_becomes_black(tmp_path):
    (array,) = create_thermal_frames(1)
    array[40:] = 8500
    dataset = read_directory(write_dataset(tmp_path / "data", [array], extratags=[(42113, "s", 0, "8500")]))
    assert get_range(dataset)[1] <= 8000
    assert load_pixels(dataset)[0][40:].max() == 0


def test_objects_of_constant_temperature_stay_distinct(tmp_path):
    arrays = [create_scene(seed, 7000, 7100, np.uint16) for seed in range(2)]
    arrays[0][OBJECT] = 7400
    arrays[1][OBJECT] = 7850
    warm, hot = load_pixels(read_directory(write_dataset(tmp_path / "data", arrays)))
    assert np.median(hot[OBJECT]) - np.median(warm[OBJECT]) > 40


@pytest.mark.parametrize(
    ("suffix", "options"),
    [("png", {}), ("ppm", {}), ("tiff", {"photometric": "rgb"}), ("tiff", {"photometric": "rgb", "planarconfig": 2})],
)
def test_16_bit_color_keeps_its_low_byte_and_its_balance(tmp_path, suffix, options):
    rgb = np.dstack([create_scene(0, 0, maximum, np.uint16) for maximum in (4095, 2000, 500)])
    stored = rgb
    if suffix != "tiff":  # OpenCV writes BGR.
        stored = rgb[..., ::-1]
    elif "planarconfig" in options:
        stored = np.moveaxis(rgb, 2, 0)
    (pixels,) = load_pixels(read_directory(write_dataset(tmp_path / "data", [stored], suffix, **options)))
    assert np.abs(rgb / 4095 * 255 - pixels).max() <= 0.501


def test_mixed_depths_have_one_range_for_each_sample_type(tmp_path):
    directory = write_dataset(tmp_path / "data", [create_scene(0, 0, 4095, np.uint16), create_scene(1, dtype="f4")])
    dataset = read_directory(write_dataset(directory, [create_scene(2, 0, 255, np.uint8)], "png"))
    assert dataset.images["pixel_range"].to_list() == ["[0, 4095]", "[0, 1]", None]
    assert dataset.images["converted_path"].is_null().to_list() == [False, False, True]


def test_white_is_zero_is_inverted(tmp_path):
    dataset = read_directory(write_dataset(tmp_path / "data", create_thermal_frames(1), photometric="miniswhite"))
    assert measure_object_contrast(load_pixels(dataset)[0]).max() < -140


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_pillow_applies_it(tmp_path, orientation):
    array = create_scene(0, 0, 255, np.uint8)
    tags = [(274, "H", 1, orientation)]
    directory = write_dataset(tmp_path / "data", [array.astype(np.uint16) * 257, array], extratags=tags)
    dataset = read_directory(directory)
    expected = Image.fromarray(array)
    expected.getexif()[274] = orientation
    expected = ImageOps.exif_transpose(expected)
    assert np.array_equal(load_pixels(dataset)[0][..., 0], expected)
    assert dataset.images["width", "height"].unique().rows() == [expected.size]


@pytest.mark.parametrize("band_count", [2, 3])
@pytest.mark.parametrize("planar_configuration", [None, "separate"])
def test_pages_and_bands_become_channels(tmp_path, band_count, planar_configuration):
    bands = np.stack([create_scene(seed, 0, 255, np.uint8) for seed in range(band_count)])
    directory = write_dataset(tmp_path / "data", [bands], photometric="minisblack", planarconfig=planar_configuration)
    (pixels,) = load_pixels(read_directory(directory))
    assert np.array_equal(np.moveaxis(pixels, 2, 0)[:band_count], bands)


def test_each_band_has_its_own_range(tmp_path):
    bands = np.stack([create_scene(0, 0, maximum, np.uint16) for maximum in (100, 3000, 60_000)])
    (pixels,) = load_pixels(read_directory(write_dataset(tmp_path / "data", [bands], photometric="minisblack")))
    assert measure_object_contrast(pixels).min() > 120


@pytest.mark.parametrize(
    ("band_count", "axis", "options"),
    [
        (4, 2, {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        (4, 2, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (8, 2, {"photometric": "minisblack", "planarconfig": "contig"}),
        (200, 0, {"photometric": "minisblack"}),
    ],
)
def test_more_than_three_bands_need_a_selection(tmp_path, band_count, axis, options):
    bands = [create_scene(seed % 9, 20, 230, np.uint8) for seed in range(band_count)]
    directory = write_dataset(tmp_path / "data", [np.stack(bands, axis)], **options)
    (error,) = get_findings(read_directory(directory))
    assert f"{band_count} bands" in error.message
    (pixels,) = load_pixels(read_directory(directory, bands=[band_count, 1, 2]))
    assert np.array_equal(pixels, np.dstack([bands[-1], bands[0], bands[1]]))
    assert get_error_kinds(read_directory(directory, bands=band_count + 1)) == {"unreadable_image"}


def test_ordinary_tiff_files_are_used_as_they_are(tmp_path):
    directory = write_dataset(tmp_path / "data", [create_scene(seed, 0, 255, np.uint8) for seed in range(8)])
    paths = sorted((directory / "images").iterdir())
    for path, mode in zip(paths, ["1", "P", "CMYK", "RGBA", "LA", "YCbCr", "RGBX"], strict=False):
        Image.fromarray(tifffile.imread(path)).convert(mode).save(path)
    with tifffile.TiffWriter(paths[-1]) as writer:
        writer.write(create_scene(0, 0, 255, np.uint8))
        writer.write(create_scene(0, 0, 255, np.uint8)[::4, ::4], subfiletype=1)
    dataset = read_directory(directory)
    assert get_findings(dataset) == []
    assert dataset.images["converted_path"].to_list() == [None] * 8


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_16_bit_transparency_is_kept(tmp_path, suffix):
    rgba = np.dstack([create_scene(0, 0, 65535, np.uint16)] * 3 + [np.zeros((HEIGHT, WIDTH), np.uint16)])
    rgba[..., 3][OBJECT] = 65535
    dataset = read_directory(write_dataset(tmp_path / "data", [rgba], suffix))
    assert get_error_kinds(dataset) == {"transparent"}
    assert np.array_equal(np.asarray(Image.open(dataset.images["converted_path"][0]))[..., 3], rgba[..., 3] // 257)


@pytest.mark.parametrize(("suffix", "is_rejected"), [("gif", True), ("png", True), ("webp", True), ("mpo", False)])
def test_animations_need_first_frame(tmp_path, suffix, is_rejected):
    directory = write_dataset(tmp_path / "data", [])
    first, second = (Image.fromarray(create_scene(seed, 0, 255, np.uint8)).convert("RGB") for seed in range(2))
    first.save(directory / "images" / f"clip.{suffix}", save_all=True, append_images=[second])
    (directory / "labels" / "clip.txt").write_text(YOLO_ROW)
    assert get_error_kinds(read_directory(directory)) == ({"animated_image"} if is_rejected else set())
    assert get_findings(read_directory(directory, accept="first_frame")) == []


@pytest.mark.parametrize(
    ("suffix", "array"),
    [
        ("png", np.zeros((HEIGHT, WIDTH, 3), np.uint8)),
        ("jpg", np.full((HEIGHT, WIDTH, 3), (10, 200, 90), np.uint8)),
        ("png", np.rint(create_scene(0)).astype(np.uint8)),
        ("tiff", np.full((HEIGHT, WIDTH), 7500, np.uint16)),
        ("tiff", np.full((HEIGHT, WIDTH), np.nan, np.float32)),
    ],
)
@pytest.mark.parametrize("has_boxes", [True, False])
def test_a_blank_image_is_an_error_only_with_boxes(tmp_path, suffix, array, has_boxes):
    directory = write_dataset(tmp_path / "data", create_thermal_frames(2))
    dataset = read_directory(write_dataset(directory, [array], suffix, label=YOLO_ROW if has_boxes else ""))
    (finding,) = [finding for finding in dataset.findings if finding.kind == "blank_image"]
    assert finding.severity == ("error" if has_boxes else "warning")
    assert finding.file.endswith(f"frame_2.{suffix}")


def test_a_jpeg_with_only_fine_detail_is_not_blank(tmp_path):
    checkerboard = (np.indices((HEIGHT, WIDTH)).sum(0) % 2 * 100).astype(np.uint8)
    assert get_findings(read_directory(write_dataset(tmp_path / "data", [checkerboard], "jpg"))) == []


def test_a_range_that_misses_the_data_gives_blank_images_despite_hot_pixels(tmp_path):
    (array,) = create_thermal_frames(1)
    array[3, 3] = 65535
    dataset = read_directory(write_dataset(tmp_path / "data", [array]), pixel_range=[20_000, 30_000])
    assert get_error_kinds(dataset) == {"blank_image"}


def test_users_name_converted_images_by_their_own_files(tmp_path):
    directory = write_dataset(tmp_path / "data", create_thermal_frames())
    paths = sorted((directory / "images").iterdir())
    hashes = [hash_file(path) for path in paths]
    before = sorted(directory.rglob("*"))
    (tmp_path / "exclude.txt").write_text(hashes[0])
    (tmp_path / "manifest.txt").write_text("\n".join(hashes[1:]))
    (tmp_path / "metadata.csv").write_text("file,site\nframe_1.tiff,north\nframe_2.tiff,south\n")
    keys = {"exclude": "exclude.txt", "manifest": "manifest.txt", "metadata": "metadata.csv"}
    dataset = read_directory(directory, **{key: tmp_path / name for key, name in keys.items()})
    assert get_findings(dataset) == []
    assert dataset.images["path", "sha256", "site"].rows() == [
        (str(paths[1]), hashes[1], "north"),
        (str(paths[2]), hashes[2], "south"),
    ]
    assert sorted(directory.rglob("*")) == before


UNSUPPORTED = [
    ("HEIC", b"\0\0\0\x18ftypheic", "HEIC"),
    ("jpg", b"\0\0\0\x18ftypheic", "HEIC"),
    ("avif", b"\0\0\0\x18ftypavif", "AVIF"),
    ("exr", b"v/1\x01", "EXR"),
    ("dcm", bytes(128) + b"DICM", "DICOM"),
    ("", bytes(128) + b"DICM", "DICOM"),
    ("dng", b"II*\0", "RAW"),
    ("CR2", b"II*\0", "RAW"),
    ("jxl", b"\xff\x0a", "JPEG XL"),
    ("npy", b"\x93NUMPY", "NumPy"),
    ("nii.gz", b"\x1f\x8b", "NIfTI"),
]


def get_error_text(directory):
    try:
        return "\n".join(finding.message for finding in get_findings(read_directory(directory)))
    except UserError as error:
        return str(error).replace(str(directory), "")


@pytest.mark.parametrize(("suffix", "content", "format_name"), UNSUPPORTED)
@pytest.mark.parametrize("layout", ["unlabeled", "yolo", "coco", "beside other images"])
def test_unsupported_formats_are_named(tmp_path, suffix, content, format_name, layout):
    directory = write_dataset(tmp_path / "data", create_thermal_frames(2 if layout == "beside other images" else 0))
    name = f"scan.{suffix}".rstrip(".")
    (directory / "images" / name).write_bytes(content)
    if layout == "coco":
        coco = {
            "images": [{"id": 1, "file_name": name, "width": WIDTH, "height": HEIGHT}],
            "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}],
            "categories": [{"id": 1, "name": "a"}],
        }
        (directory / "annotations.json").write_text(json.dumps(coco))
    elif layout != "unlabeled":
        (directory / "labels" / "scan.txt").write_text(YOLO_ROW)
    assert format_name in get_error_text(directory)


def test_skipped_files_are_reported_unless_they_accompany_an_image(tmp_path):
    directory = write_dataset(tmp_path / "data", create_thermal_frames(1))
    for name in ("frame_0.CR2", "depth.exr", "other.jxl"):
        (directory / "images" / name).write_bytes(b"data")
    (warning,) = [finding for finding in read_directory(directory).findings if finding.kind == "unsupported_format"]
    assert warning.severity == "warning"
    assert warning.file == str(directory / "images" / "other.jxl")


def test_an_image_above_the_pixel_limit_is_rejected_from_its_header(tmp_path):
    directory = write_dataset(tmp_path / "data", [create_scene(0, 0, 255, np.uint8), *create_thermal_frames(1)])
    for path in (directory / "images").iterdir():
        with tifffile.TiffFile(path, mode="r+b") as tiff:
            for tag in ("ImageWidth", "ImageLength"):
                tiff.pages[0].tags[tag].overwrite(60_000)
    assert ["178,956,970" in finding.message for finding in get_findings(read_directory(directory))] == [True, True]


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_a_truncated_file_is_unreadable(tmp_path, suffix):
    directory = write_dataset(tmp_path / "data", create_thermal_frames(1), suffix)
    path = directory / "images" / f"frame_0.{suffix}"
    path.write_bytes(path.read_bytes()[:1500])
    assert get_error_kinds(read_directory(directory)) == {"unreadable_image"}
