import numpy as np
import polars as pl
import pytest
from datasets.shape_images import (
    CORNER_SHAPE,
    DIAGONAL_BAR,
    TRIANGLE,
    assert_labels_match_pixels,
    build_rectangle,
    create_operation_context,
    create_shape_dataset,
    extract_counts,
    mask_color,
    read_public_dataset,
    select_first_by_hash,
    with_reversed_rows,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydantic import ValidationError

from synthtrial.core.boxes import CXCYWH, to_xyxy
from synthtrial.core.errors import UserError
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.imaging.backgrounds import GRID_SIZE, Background
from synthtrial.datasets.operations import replace_background
from synthtrial.study.derivations import ReplaceBackground


def run_replace_background(directory, source, scenes, name="output", threads=1, **settings):
    spec = ReplaceBackground(**{"replace_background": "source", "backgrounds": "scenes"} | settings)
    context = create_operation_context(directory, name, threads, source=source, scenes=scenes)
    return replace_background.build_dataset(spec, context)


@pytest.fixture
def dark_scenes(tmp_path):
    scenes = create_shape_dataset(tmp_path / "scenes", [{}] * 3, size=(200, 300), seed=1)
    for gray_level, path in zip((10, 30, 50), scenes.images["path"], strict=True):
        Image.new("RGB", (200, 300), (gray_level,) * 3).save(path)
    return scenes


@pytest.mark.parametrize("with_polygons", [True, False])
def test_only_objects_are_composited_and_their_labels_match(tmp_path, dark_scenes, with_polygons):
    shapes = [{"red": TRIANGLE, "blue": DIAGONAL_BAR}, {"green": CORNER_SHAPE}] * 4
    source = create_shape_dataset(tmp_path / "source", shapes, with_polygons)
    output = run_replace_background(tmp_path, source, dark_scenes)
    assert output.boxes["class"].sort().equals(source.boxes["class"].sort())
    assert_labels_match_pixels(output, tolerance=3)
    for row, source_sha256 in zip(output.images.iter_rows(named=True), source.images["sha256"], strict=True):
        pixels = load_rgb(row["path"])
        scene = dark_scenes.images.filter(sha256=row["parents"][1])
        assert row["parents"] == [source_sha256, scene["sha256"].item()]
        assert np.median(pixels) == load_rgb(scene["path"].item())[0, 0, 0]
        assert (pixels.min(2) > 90).mean() < 0.001  # the gray background of the source
        assert (row["method"], row["split"], row["camera"]) == ("background", "train", 7)


def test_object_boundary_is_feathered(tmp_path, dark_scenes):
    source = create_shape_dataset(tmp_path / "source", [{"red": TRIANGLE}], with_polygons=True)
    output = run_replace_background(tmp_path, source, dark_scenes)
    red = load_rgb(output.images["path"][0])[..., 0]
    assert 150 < ((red > 80) & (red < 200)).sum() < 700  # The triangle's perimeter is 170 to 290 pixels.


def test_truncated_object_stays_at_the_image_border(tmp_path, dark_scenes):
    shapes = [{"green": CORNER_SHAPE}, {"red": build_rectangle(0, 60, 240, 100)}]
    source = create_shape_dataset(tmp_path / "source", shapes)
    output = run_replace_background(tmp_path, source, dark_scenes, scale=(0.5, 0.5))
    corner_box, full_width_box = to_xyxy(output.boxes[CXCYWH].to_numpy())
    assert corner_box == pytest.approx([1 - 35 / 240, 1 - 40 / 180, 1, 1], abs=0.01)
    assert full_width_box[[0, 2]] == pytest.approx([0, 1], abs=0.01)


def test_nested_box_moves_with_the_container(tmp_path, dark_scenes):
    shapes = {"red": build_rectangle(40, 30, 180, 140), "blue": build_rectangle(60, 50, 90, 80)}
    output = run_replace_background(tmp_path, create_shape_dataset(tmp_path / "source", [shapes] * 3), dark_scenes)
    assert output.boxes["class"].to_list() == ["red", "blue"] * 3
    assert_labels_match_pixels(output, tolerance=2.5)


@pytest.mark.parametrize("seed", range(3))
def test_objects_of_the_background_images_are_excluded(tmp_path, seed):
    source = create_shape_dataset(tmp_path / "source", [{"red": TRIANGLE}] * 12, with_polygons=True)
    shapes = [{"green": build_rectangle(left, 40, left + 80, 140)} for left in (10, 80, 150, 20, 30, 140)]
    shapes[3] |= {"blue": build_rectangle(150, 20, 200, 60)}
    scenes = create_shape_dataset(tmp_path / "scenes", [*shapes, {"blue": DIAGONAL_BAR}], seed=1)
    # Two objects have no annotation: one beside a labeled object, and one in an image without any label.
    pixels = load_rgb(scenes.images["path"][4])
    pixels[20:60, 150:200] = (30, 230, 30)
    Image.fromarray(pixels).save(scenes.images["path"][4])
    boxes = scenes.boxes.filter(pl.col("image_id") != "scenes/6").with_columns(crowd=pl.col("class") == "blue")

    output = run_replace_background(tmp_path, source, scenes.with_boxes(boxes), seed=seed)
    assert output.boxes["class"].to_list() == ["red"] * 12
    for path in output.images["path"]:
        assert not mask_color(path, "green").any()
        assert not mask_color(path, "blue").any()
    assert output.findings[-1].kind == "backgrounds"
    assert extract_counts(output.findings[-1].message) == [6, 7, 1]  # usable, in total, and without boxes


@given(
    size=st.tuples(st.integers(50, 3000), st.integers(50, 3000)),
    aspect_ratio=st.floats(0.3, 3),
    object_cells=st.lists(st.tuples(*[st.integers(0, GRID_SIZE - 1)] * 2), max_size=6),
)
def test_free_windows_have_the_aspect_ratio_and_avoid_borders_and_objects(size, aspect_ratio, object_cells):
    occupancy = np.zeros((GRID_SIZE, GRID_SIZE), np.uint8)
    for column, row in object_cells:
        occupancy[max(row - 3, 0) : row + 4, max(column - 3, 0) : column + 4] = 1
    windows = Background("", [], size, occupancy).find_free_windows(aspect_ratio)
    assert len(windows) > 0
    for left, top, right, bottom in windows[::20]:
        assert right - left == pytest.approx(aspect_ratio * (bottom - top))
        assert min(left, top, size[0] - right, size[1] - bottom) > -1e-3
        for x, y in (np.reshape(object_cells, (-1, 2)) + 0.5) / GRID_SIZE * size:
            assert not (left < x < right and top < y < bottom)


def test_backgrounds_without_a_free_window_are_rejected(tmp_path):
    source = create_shape_dataset(tmp_path / "source", [{"red": TRIANGLE}])
    scenes = create_shape_dataset(tmp_path / "scenes", [{"green": build_rectangle(20, 20, 220, 160)}])
    with pytest.raises(UserError, match="`backgrounds`") as error:
        run_replace_background(tmp_path, source, scenes)
    assert extract_counts(str(error.value)) == [0, 1, 1]  # usable, in total, and without a free window


def test_unusable_sources_are_skipped_and_counted(tmp_path, dark_scenes):
    source = create_shape_dataset(tmp_path / "source", [{"red": TRIANGLE}, {}, {"red": TRIANGLE}])
    box_without_object = source.boxes[-1].with_columns(cx=0.8, w=0.2)
    source = source.with_boxes(pl.concat([source.boxes, box_without_object]))
    output = run_replace_background(tmp_path, source, dark_scenes)
    assert output.images["parents"].list.first().equals(source.images["sha256"][:1])
    skipped_paths = [finding.file for finding in output.findings if finding.kind == "skipped_source"]
    assert skipped_paths == source.images["path"][1:].to_list()
    assert output.findings[0].kind == "skipped_sources"
    assert extract_counts(output.findings[0].message) == [2, 3, 1, 1]  # skipped, in total, and for each of two reasons


def test_output_depends_only_on_content_and_seed(tmp_path, dark_scenes):
    source = create_shape_dataset(tmp_path / "source", [{"red": TRIANGLE, "blue": DIAGONAL_BAR}] * 5)
    expected_hashes = run_replace_background(tmp_path, source, dark_scenes).images["sha256"]
    reordered = run_replace_background(
        tmp_path, with_reversed_rows(source), with_reversed_rows(dark_scenes), "reordered", threads=3
    )
    assert reordered.images["sha256"].reverse().equals(expected_hashes)
    reseeded = run_replace_background(tmp_path, source, dark_scenes, "other_seed", seed=1)
    assert set(reseeded.images["sha256"]).isdisjoint(expected_hashes)


def test_descending_scale_range_is_rejected():
    with pytest.raises(ValidationError) as error:
        ReplaceBackground(replace_background="a", backgrounds="b", scale=[1, 0.5])
    assert [details["loc"] for details in error.value.errors()] == [("scale",)]


def test_real_objects_are_composited_onto_training_images(tmp_path, public_data):
    source = select_first_by_hash(read_public_dataset(tmp_path, public_data / "waste-isolated"), 40)
    scenes = read_public_dataset(tmp_path, public_data / "waste-tabletop")
    output = run_replace_background(tmp_path, source, scenes, backgrounds="scenes.train")
    skipped_count = sum(finding.kind == "skipped_source" for finding in output.findings)
    assert len(output) >= 32
    assert len(output) + skipped_count == 40
    assert set(output.images["parents"].list.last()) <= set(scenes.get_split("train").images["sha256"])
    source_hashes = output.images["parents"].list.first().to_list()
    used_source = source.with_images(source.images.filter(pl.col("sha256").is_in(source_hashes)))
    assert output.boxes.height == used_source.boxes.height


def test_alpha_channel_of_a_render_is_used_as_the_mask(tmp_path, dark_scenes):
    """The object is a ring, which no polygon can represent. Its transparent pixels are green, which must not appear."""
    source = create_shape_dataset(tmp_path / "source", [{"red": build_rectangle(60, 40, 160, 140)}])
    distance = np.hypot(*(np.indices((180, 240)) + 0.5 - np.reshape([90, 110], (2, 1, 1))))
    is_ring = ((distance > 25) & (distance < 50))[..., None]
    rgba = np.where(is_ring, [230, 30, 30, 255], [0, 255, 0, 0]).astype(np.uint8)
    Image.fromarray(rgba).save(source.images["path"][0])
    output = run_replace_background(tmp_path, source, dark_scenes)
    assert_labels_match_pixels(output, tolerance=2)
    pixels = load_rgb(output.images["path"][0])
    cx, cy = output.boxes.select("cx", "cy").row(0)
    assert pixels[..., 1].max() < 70
    assert (pixels[int(cy * 180), int(cx * 240)] == pixels[0, 0]).all()
