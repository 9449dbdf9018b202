"""Which images count as one independent unit."""

import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from datasets.io.exports import load_dataset
from duplicates.generated_images import draw_scene
from hypothesis import given
from hypothesis import strategies as st
from leaks_injection import apply_color_jitter
from PIL import Image, ImageOps
from scipy.cluster.hierarchy import DisjointSet

from synthtrial.audit import label_health
from synthtrial.audit.leakage import find_leaks
from synthtrial.datasets.building import build_and_save_dataset
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.datasets.units import assign_units, describe_units
from synthtrial.design.purposes import Purpose
from synthtrial.study.derivations import Transform
from synthtrial.study.leakage import Leakage
from synthtrial.study.reading import Read
from synthtrial.study.selections import Merge, Sample
from synthtrial.study.splitting import Split


@pytest.fixture
def build_dataset(tmp_path):
    store = DatasetStore(tmp_path / "datasets")
    return lambda name, spec, depth="thorough": build_and_save_dataset(
        spec, Context(name, None, store, 2, Purpose(depth=depth))
    )


def write_scene(directory, name, background, positions, rng, object_seed=99, object_size=14):
    """Writes an image of small objects at `positions` on `background`, with sensor noise, and its YOLO labels."""
    directory.mkdir(exist_ok=True)
    image = background.copy()
    for index, position in enumerate(positions):
        image.paste(draw_scene(object_seed + index, (object_size, object_size)), tuple(map(int, position)))
    noisy = np.asarray(image) + rng.normal(0, 2, (image.height, image.width, 1))
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(directory / f"{name}.jpg", quality=92)
    boxes = [
        np.array([int(x) + object_size / 2, int(y) + object_size / 2, object_size, object_size]) / (image.size * 2)
        for x, y in positions
    ]
    (directory / f"{name}.txt").write_text("".join(f"0 {' '.join(map(str, box))}\n" for box in boxes))


def get_units(dataset):
    """Returns the file stems of each unit, sorted."""
    stems = dataset.images.group_by("unit").agg(pl.col("path").str.extract(r"([^/]*)\.\w+$"))["path"]
    return sorted(sorted(unit) for unit in stems.to_list())


@given(
    st.lists(st.tuples(st.integers(0, 11), st.none() | st.integers(0, 3), st.none() | st.integers(0, 14)), min_size=1),
    st.randoms(),
)
def test_units_are_the_connected_sets_of_bytes_groups_and_parents(rows, random):
    def build_image_table(rows):
        cells = [
            (str(sha), None if group is None else f"g{group}", [str(sha if parent is None else parent)])
            for sha, group, parent in rows
        ]
        return Dataset.from_tables(
            pl.DataFrame(cells, {"sha256": pl.String, "group": pl.String, "parents": pl.List(pl.String)}, orient="row"),
            pl.DataFrame(),
        ).images

    components = DisjointSet([*range(15), *"0123"])
    for sha, group, parent in rows:
        components.merge(sha, sha if parent is None else parent)
        components.merge(sha, sha if group is None else str(group))
    images = build_image_table(rows)
    pairs = {(components[sha], unit) for (sha, _, _), unit in zip(rows, images["unit"], strict=True)}
    assert len(pairs) == len(dict(pairs))  # No component has two units.
    assert len(pairs) == images["unit"].n_unique()  # No unit has two components.
    assert dict(build_image_table(random.sample(rows, len(rows)))["sha256", "unit"].rows()) == dict(
        images["sha256", "unit"].rows()
    )
    assert assign_units(images).equals(images)


@pytest.mark.parametrize("names", ["a{video}_{frame}", "{count:03d}", "{hash:x}"])
@pytest.mark.parametrize(("pan", "step"), [(3, -3), (0, 2)], ids=["the camera moves", "the objects move"])
def test_three_videos_of_twelve_frames_are_three_units(tmp_path, build_dataset, names, pan, step):
    rng = np.random.default_rng(0)
    expected = []
    for video in range(3):
        panorama = draw_scene(video, (240, 150))
        start = rng.uniform(40, 120, (1 + video, 2))
        stems = [
            names.format(video=video, frame=frame, count=12 * video + frame, hash=rng.integers(2**40))
            for frame in range(12)
        ]
        for frame, stem in enumerate(stems):
            background = panorama.crop((pan * frame, 0, 200 + pan * frame, 150))
            write_scene(
                tmp_path / "data",
                stem,
                background,
                start + np.array([step * frame, 0]),
                rng,
                object_seed=10 * video + 50,
            )
        expected.append(sorted(stems))
    dataset = build_dataset("frames", Read(read=tmp_path / "data"))
    assert get_units(dataset) == sorted(expected)
    # The images, the units, the size of the largest unit, and the images that are linked for each reason.
    image_count, unit_count, max_size, *linked_counts = map(int, re.findall(r"\d+", describe_units(dataset.images)))
    assert (image_count, unit_count, max_size) == (36, 3, 12)
    assert 36 in linked_counts
    assert len(get_units(build_dataset("independent", Read(read=tmp_path / "data"), "copies"))) == 36


@pytest.mark.parametrize(
    ("stems", "expected_count"),
    [
        (["walk_mp4-3_jpg.rf.0123abcd", "walk_mp4-90_jpg.rf.0123abce", "run_MOV-3_jpg.rf.0123abcf"], 2),
        (["walk.mp4_0003", "walk.mp4_0090", "IMG_0090"], 2),
        (["clip1_frame3", "clip1_frame90", "clip12_frame3"], 2),
        (["video_1/0003", "video_1/0090", "video_2/0003"], 2),
        (["frame_0003", "frame_0090", "clip_0001", "clip_0002", "video_12"], 5),
    ],
)
def test_frames_are_grouped_by_the_video_in_their_names(tmp_path, stems, expected_count):
    for index, stem in enumerate(stems):
        (tmp_path / "d" / stem).parent.mkdir(parents=True, exist_ok=True)
        draw_scene(index, (32, 32)).save(tmp_path / "d" / f"{stem}.png")
    assert load_dataset(tmp_path / "d").images["unit"].n_unique() == expected_count


@pytest.mark.parametrize("object_count", [1, 3])
def test_a_shared_background_links_no_images_and_a_copy_does(tmp_path, build_dataset, object_count):
    rng = np.random.default_rng(1)
    for index in range(30):
        write_scene(tmp_path / "data", f"{index:02d}", draw_scene(0), rng.uniform(0, 170, (object_count, 2)), rng)
    ImageOps.mirror(apply_color_jitter(Image.open(tmp_path / "data" / "07.jpg"), rng)).save(
        tmp_path / "data" / "copy.jpg"
    )
    units = get_units(build_dataset("real", Read(read=tmp_path / "data")))
    assert [unit for unit in units if len(unit) > 1] == [["07", "copy"]]


def test_objects_too_small_for_the_working_size_are_compared_in_the_files(tmp_path, build_dataset):
    rng = np.random.default_rng(2)
    background = draw_scene(0).resize((2800, 2100))
    for index in range(4):
        write_scene(tmp_path / "data", str(index), background, rng.uniform(100, 2000, (1, 2)), rng, object_size=10)
    Image.open(tmp_path / "data" / "2.jpg").save(tmp_path / "data" / "copy.jpg", quality=80)
    assert get_units(build_dataset("photos", Read(read=tmp_path / "data"))) == [["0"], ["1"], ["2", "copy"], ["3"]]


def test_units_pass_to_samples_derived_images_and_merges(tmp_path, build_dataset):
    rng = np.random.default_rng(0)
    for directory, index, seed in (("a", 0, 0), ("a", 1, 0), ("a", 2, 1), ("b", 3, 1), ("b", 4, 2)):
        write_scene(tmp_path / directory, str(index), draw_scene(seed), [(50, 50)], rng)
    first = build_dataset("a", Read(read=tmp_path / "a"))
    build_dataset("b", Read(read=tmp_path / "b"))
    assert get_units(build_dataset("all", Merge(merge=["a", "b"]))) == [["0", "1"], ["2", "3"], ["4"]]
    assert get_units(build_dataset("some", Sample(sample="a", n=3))) == get_units(first)
    derived = build_dataset("changed", Transform(transform="a", effects=["noise", "lighting"]))
    assert set(derived.images["unit"]) == set(first.images["unit"])


def test_the_audit_rejects_a_unit_that_is_in_training_and_test_data(tmp_path, build_dataset):
    rng = np.random.default_rng(0)
    for frame in range(10):
        write_scene(tmp_path / "data", str(frame), draw_scene(0), [(20 + 6 * frame, 50)], rng)
        write_scene(tmp_path / "data", f"other{frame}", draw_scene(frame + 1), rng.uniform(0, 170, (1, 2)), rng)
    frames = build_dataset("frames", Read(read=tmp_path / "data"))
    early = frames.with_images(frames.images.filter(pl.col("path").str.contains("/[012].jpg")))
    late = frames.with_images(frames.images.filter(pl.col("path").str.contains("/[789].jpg")))
    report = find_leaks({"early": early}, {}, {"late": late}, [frames], Leakage(), 1)
    assert report.leaks["stops"].to_list() == [True] * 3
    assert report.exclude.height == 3
    allowed = find_leaks({"early": early}, {}, {"late": late}, [frames], Leakage(allow="overlap"), 1)
    assert not allowed.leaks["stops"].any()


def get_collapse_kinds(dataset):
    kinds = [finding.kind for finding in label_health.check_labels("d", dataset)]
    return [kind for kind in kinds if kind in ("label_collapse", "repeated_labels")]


@pytest.mark.parametrize("edit", ["bytes", "encoding", "light"])
def test_eleven_images_copied_36_times_are_no_label_collapse(tmp_path, build_dataset, edit):
    rng = np.random.default_rng(0)
    directory = tmp_path / "data"
    for index in range(11):
        write_scene(directory, str(index), draw_scene(0, (128, 96)), rng.uniform(0, 80, (1, 2)), rng)
        for copy in range(35):
            image = Image.open(directory / f"{index}.jpg")
            target = directory / f"{index}_{copy}.jpg"
            shutil.copy(directory / f"{index}.txt", target.with_suffix(".txt"))
            if edit == "bytes":
                shutil.copy(image.filename, target)
            else:
                (apply_color_jitter(image, rng) if edit == "light" else image).save(target, quality=60 + copy)
    dataset = build_dataset("oversampled", Read(read=directory), "quick")
    assert get_collapse_kinds(dataset) == []
    if edit != "light":
        assert len(get_units(dataset)) == 11


def test_one_box_on_images_from_a_fixed_camera_is_still_a_label_collapse(tmp_path, build_dataset):
    rng = np.random.default_rng(0)
    for index in range(40):
        write_scene(tmp_path / "data", f"walk_mp4-{index}", draw_scene(0), rng.uniform(0, 170, (1, 2)), rng)
        (tmp_path / "data" / f"walk_mp4-{index}.txt").write_text("0 0.9 0.5 0.1 0.1\n")
    assert get_collapse_kinds(build_dataset("collapsed", Read(read=tmp_path / "data"), "quick")) == ["label_collapse"]


class TestPublicData:
    def test_the_real_darts_images_are_one_unit_for_each_throw_and_split_without_a_leak(
        self, public_data, build_dataset
    ):
        real = build_dataset("photos", Read(read=public_data / "darts" / "photos"))
        # The file names are the times of day, and the images of one throw were taken within 20 seconds.
        timestamp = pl.col("path").str.extract(r"(\d{8}_\d{6})").str.to_datetime("%Y%m%d_%H%M%S")
        throw = (timestamp.diff().dt.total_seconds() > 20).fill_null(False).cum_sum()
        assert get_units(real) == get_units(real.with_images(real.images.sort("path").with_columns(unit=throw)))
        dataset = build_dataset("parts", Split(split="photos", fractions={"train": 0.5, "test": 0.5}))
        assert sorted(dataset.images["split"].value_counts()["count"]) == [16, 17]
        assert find_leaks(
            {"a": dataset.get_split("train")}, {}, {"b": dataset.get_split("test")}, [], Leakage(), 2
        ).leaks.is_empty()

    def test_renders_of_one_scene_are_not_one_unit(self, public_data, build_dataset):
        assert len(get_units(build_dataset("renders", Read(read=public_data / "darts" / "renders"), "quick"))) > 350

    def test_renders_with_the_colors_of_the_real_images_leak_into_none(self, public_data, tmp_path):
        real = load_dataset(public_data / "darts" / "photos")
        renders = load_dataset(public_data / "darts" / "renders")
        target = np.asarray(Image.open(real.images["path"][5]), float).reshape(-1, 3)
        shutil.copytree(public_data / "darts" / "renders" / "labels", tmp_path / "r", copy_function=shutil.copyfile)
        (tmp_path / "r").chmod(0o755)
        for path in renders.images["path"][:40]:
            pixels = np.asarray(Image.open(path), float)
            ranks = pixels.reshape(-1, 3).argsort(0).argsort(0)
            matched = np.take_along_axis(np.sort(target, 0), ranks, 0).reshape(pixels.shape)
            Image.fromarray(matched.astype(np.uint8)).save(tmp_path / "r" / Path(path).name, quality=92)
        assert find_leaks({"r": load_dataset(tmp_path / "r")}, {}, {"p": real}, [], Leakage(), 2).leaks.is_empty()

    def test_real_videos_under_plain_names_get_too_few_units_for_a_verdict(self, public_data, tmp_path, build_dataset):
        (tmp_path / "data").mkdir()
        for letter, video in zip("abc", ("17_25_23", "17_26_23", "17_31_11"), strict=True):
            for frame in range(12):
                for file in (public_data / "cones-cubes").glob(f"*/*/*{video}_Pro_mp4-{frame}_*"):
                    shutil.copyfile(file, tmp_path / "data" / f"{letter}{frame}{file.suffix}")
        assert [len(unit) for unit in get_units(build_dataset("frames", Read(read=tmp_path / "data")))] == [12, 12, 12]
