"""Measures and repairs each factor on generated scenes, in which the pixels show the correct boxes and colors."""

import shutil
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pytest
from builders import create_context, read_dataset
from PIL import Image, ImageDraw, ImageFilter

from synthtrial.core.boxes import CXCYWH, compute_iou_matrix, to_cxcywh, to_xyxy
from synthtrial.core.errors import UserError
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.content import hash_content, list_training_images
from synthtrial.datasets.operations import repair
from synthtrial.datasets.repairs.pipeline import RepairPipeline
from synthtrial.datasets.repairs.registry import FACTORS_BY_NAME
from synthtrial.datasets.repairs.tables import build_gap_tables
from synthtrial.study.repairs import FACTORS, REPAIR_ORDER, Repair

IMAGE_SIZE = (128, 96)
CLASSES = ("a", "b")


@dataclass(frozen=True)
class SceneSettings:
    """The distribution of the generated scenes. The defaults are those of the real set."""

    object_size: int = 16
    object_count: int = 4
    first_class_probability: float = 0.5
    box_margin: float = 0.0  # of the object's size
    blur_radius: float = 0
    colors: tuple = ((235, 200, 30), (200, 30, 30))
    background_amplitude: int = 30
    noise_sigma: float = 0


# The factor of each injected domain gap, and the settings that cause it.
INJECTED_GAPS = {
    "larger": ("size", {"object_size": 30}),
    "smaller": ("size", {"object_size": 9}),
    "recolored": ("colour", {"colors": ((40, 220, 200), (30, 60, 230))}),
    "blurred": ("detail", {"blur_radius": 1.1}),
    "noisy": ("detail", {"noise_sigma": 12}),
    "uniform": ("background", {"background_amplitude": 0}),
    "sparse": ("layout", {"object_count": 1}),
    "crowded": ("layout", {"object_count": 8}),
    "loose": ("boxes", {"box_margin": 0.25}),
    "tight": ("boxes", {"box_margin": -0.15}),
    "imbalanced": ("classes", {"first_class_probability": 0.12, "object_count": 2}),
}


def create_scene_dataset(directory, seed, image_count=40, **overrides):
    """Writes and reads a YOLO dataset of disjoint squares on smooth gray noise. `overrides` are `SceneSettings`."""
    rng = np.random.default_rng(seed)
    settings = SceneSettings(**overrides)
    directory.mkdir()
    (directory / "classes.txt").write_text("\n".join(CLASSES))
    for index in range(image_count):
        amplitude = settings.background_amplitude
        background = Image.fromarray(rng.integers(110 - amplitude, 111 + amplitude, (9, 12), dtype=np.uint8))
        image = background.resize(IMAGE_SIZE, Image.Resampling.BICUBIC).convert("RGB")
        label_lines = []
        for cell in rng.permutation(12)[: settings.object_count]:
            size = settings.object_size + rng.integers(-1, 2)
            class_index = int(rng.random() > settings.first_class_probability)
            top_left = np.array([cell % 4, cell // 4]) * 32 + rng.integers(33 - size, size=2)
            ImageDraw.Draw(image).rectangle([*top_left, *top_left + size - 1], settings.colors[class_index])
            xyxy = np.array([*top_left - settings.box_margin * size, *top_left + (1 + settings.box_margin) * size])
            cxcywh = to_cxcywh((xyxy / (IMAGE_SIZE * 2)).clip(0, 1)[None])[0]
            label_lines.append(" ".join(map(str, [class_index, *cxcywh])))
        pixels = np.array(image.filter(ImageFilter.GaussianBlur(settings.blur_radius)))
        pixels = (pixels + rng.normal(0, settings.noise_sigma, pixels.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        (directory / f"{index}.txt").write_text("\n".join(label_lines))
    return read_dataset(directory, CLASSES)


def create_degenerate_dataset(directory, seed):
    """Writes and reads a dataset of one class, with tiny, elongated and empty images, and extreme box sizes."""
    rng = np.random.default_rng(seed)
    directory.mkdir()
    (directory / "classes.txt").write_text("\n".join(CLASSES))
    boxes = ["0.5 0.5 1 1", "0.5 0.5 0.004 0.004", "0.02 0.5 0.04 1", "0.9 0.9 0.2 0.2", "0.5 0.5 0.3 0.3"]
    for index in range(rng.integers(1, 6)):
        shape = [(12, 12), (9, 300), (200, 40), (64, 64)][rng.integers(4)]
        pixels = rng.integers(rng.choice([1, 256]), size=(*shape, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        min_box_count = 1 if index == 0 else 0
        selected_boxes = rng.choice(boxes, rng.integers(min_box_count, 4), replace=False)
        (directory / f"{index}.txt").write_text("".join(f"{seed % 2} {box}\n" for box in selected_boxes))
    return read_dataset(directory, CLASSES)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return create_scene_dataset(tmp_path_factory.mktemp("real") / "real", 0)


def run_repair(directory, synthetic, real, threads=1, **settings):
    context = replace(create_context(directory, synthetic=synthetic, real=real), threads=threads)
    return repair.build_dataset(Repair(repair="synthetic", toward="real", **settings), context)


def create_pipeline(synthetic, real, imgsz=640):
    return RepairPipeline(synthetic, real, imgsz, seed=0, threads=1)


def measure_largest_gap(synthetic, real, factor):
    return create_pipeline(synthetic, real).get_gaps((), factor)[0]


def assert_boxes_match_objects(dataset):
    """Asserts that the boxes of `dataset` enclose all saturated pixels, and little else."""
    unboxed_pixel_counts = []
    filled_fractions = []
    for row in dataset.images.iter_rows(named=True):
        object_mask = np.ptp(load_rgb(row["path"]).astype(int), axis=2) > 85
        box_mask = np.zeros_like(object_mask)
        cxcywh = dataset.boxes.filter(image_id=row["image_id"]).select(CXCYWH).to_numpy()
        for left, top, right, bottom in np.rint(to_xyxy(cxcywh) * (IMAGE_SIZE * 2)).astype(int).tolist():
            box_mask[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
            filled_fractions.append(object_mask[top:bottom, left:right].mean())
        unboxed_pixel_counts.append((object_mask & ~box_mask).sum())
    assert np.mean(unboxed_pixel_counts) < 3
    assert np.quantile(filled_fractions, 0.1) > 0.7


def test_registry_has_exactly_the_factors_of_the_study_file():
    assert tuple(FACTORS_BY_NAME) == FACTORS
    assert sorted(REPAIR_ORDER) == sorted(FACTORS)


@pytest.mark.parametrize("gap_name", INJECTED_GAPS)
def test_repair_closes_an_injected_gap_with_correct_boxes_and_lineage(tmp_path, real, gap_name):
    factor, overrides = INJECTED_GAPS[gap_name]
    synthetic = create_scene_dataset(tmp_path / "synthetic", 1, **overrides)
    repaired = run_repair(tmp_path, synthetic, real, factors=factor)
    initial_gap = measure_largest_gap(synthetic, real, factor)
    remaining_gap = measure_largest_gap(repaired, real, factor)
    assert initial_gap.differs
    assert remaining_gap.difference < max(1, initial_gap.difference / 3)

    parents = repaired.images["parents"]
    has_real_parent = parents.list.eval(pl.element().is_in(real.images["sha256"].implode())).list.any()
    reuses_source_files = set(repaired.images["sha256"]) <= set(synthetic.images["sha256"])
    assert repaired.images["image_id"].is_unique().all()
    assert set(parents.list.first()) <= set(synthetic.images["sha256"])
    assert set(has_real_parent) == {factor == "background"}
    assert reuses_source_files == (factor in ("boxes", "classes"))
    assert_boxes_match_objects(repaired)


def test_gap_table_has_the_generated_values(tmp_path, real):
    synthetic = create_scene_dataset(
        tmp_path / "synthetic", 1, object_size=28, object_count=2, first_class_probability=0.85
    )
    gaps = build_gap_tables(create_pipeline(synthetic, real, imgsz=64), ())["gaps"]
    values = {row["measure"]: (row["synthetic"], row["real"]) for row in gaps.iter_rows(named=True)}
    assert values["size of objects (px)"] == pytest.approx((14, 8), rel=0.02)  # at half the image size
    assert values["objects in a picture"] == pytest.approx((2, 4))
    expected_percentages = [100 * (dataset.boxes["class"] == "a").mean() for dataset in (synthetic, real)]
    assert values["share of “a” (%)"] == pytest.approx(expected_percentages)
    # The direction of a gap exists only as text.
    assert "too large (14 px" in gaps.filter(factor="size")["finding"][0]


@pytest.mark.parametrize("measure", ["noise (grey levels)", "colour noise (grey levels)"])
def test_noise_is_measured_in_gray_levels(tmp_path, real, measure):
    synthetic = create_scene_dataset(tmp_path / "synthetic", 1, noise_sigma=9)
    values = {gap.measure: gap.synthetic for gap in create_pipeline(synthetic, real).get_gaps((), "detail")}
    assert values[measure] * np.sqrt(3) == pytest.approx(9, abs=1.5)


def test_repair_of_loose_boxes_recovers_the_tight_ones(tmp_path, real):
    tight = create_scene_dataset(tmp_path / "tight", 1)
    loose = create_scene_dataset(tmp_path / "synthetic", 1, box_margin=0.25)
    repaired_images = list_training_images(run_repair(tmp_path, loose, real, factors="boxes"), CLASSES)
    ious = []
    for actual, expected in zip(repaired_images, list_training_images(tight, CLASSES), strict=True):
        ious.extend(compute_iou_matrix(np.array(actual.labels)[:, 1:], np.array(expected.labels)[:, 1:]).max(1))
    assert np.median(ious) > 0.9


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_sample_of_the_real_distribution_is_not_repaired(tmp_path, real, seed):
    synthetic = create_scene_dataset(tmp_path / "synthetic", seed)
    output = run_repair(tmp_path, synthetic, real)
    assert output.images.equals(synthetic.images)
    assert output.boxes.equals(synthetic.boxes)
    assert [finding.kind for finding in output.findings] == ["repairs"]


def test_class_imbalance_causes_no_gap_in_other_factors(tmp_path, real):
    pipeline = create_pipeline(create_scene_dataset(tmp_path / "synthetic", 1, first_class_probability=0.9), real)
    assert set(FACTORS) - set(pipeline.find_factors_without_gap(FACTORS)) == {"classes"}


def test_repair_depends_only_on_content_and_seed(tmp_path, real):
    original = create_scene_dataset(
        tmp_path / "original",
        1,
        image_count=12,
        object_size=26,
        object_count=1,
        background_amplitude=0,
        blur_radius=1,
        first_class_probability=0.2,
    )
    shutil.copytree(tmp_path / "original", tmp_path / "renamed")
    for path in (tmp_path / "renamed").glob("[0-9]*"):
        path.rename(path.with_stem(f"x{99 - int(path.stem)}"))
    renamed = read_dataset(tmp_path / "renamed", CLASSES)

    def hash_repaired(name, synthetic, threads, seed):
        repaired = run_repair(tmp_path / name, synthetic, real, threads, factors=list(FACTORS), seed=seed)
        return hash_content(list_training_images(repaired, CLASSES))

    expected_hash = hash_repaired("baseline", original, threads=1, seed=0)
    assert hash_repaired("other_names", renamed, threads=3, seed=0) == expected_hash
    assert hash_repaired("other_seed", original, threads=1, seed=1) != expected_hash


@pytest.mark.parametrize("degenerate_role", ["synthetic", "real"])
@pytest.mark.parametrize("seed", range(6))
def test_every_repair_handles_degenerate_images_and_boxes(tmp_path, real, seed, degenerate_role):
    regular = real.with_images(real.images.head(6))
    datasets = {"synthetic": regular, "real": regular}
    datasets[degenerate_role] = create_degenerate_dataset(tmp_path / "degenerate", seed)
    repaired = run_repair(tmp_path, **datasets, factors=list(FACTORS))
    xyxy = to_xyxy(repaired.boxes.select(CXCYWH).to_numpy())
    assert len(repaired) > 0
    assert (xyxy > -1e-9).all()
    assert (xyxy < 1 + 1e-9).all()
    assert (xyxy[:, 2:] > xyxy[:, :2]).all()
    gaps = build_gap_tables(create_pipeline(**datasets, imgsz=96), FACTORS)["gaps"]
    assert gaps["difference"].is_finite().all()


def test_real_dataset_without_boxes_is_rejected(tmp_path, real):
    with pytest.raises(UserError, match="'real'"):
        run_repair(tmp_path, real, real.with_boxes(real.boxes.clear()))
