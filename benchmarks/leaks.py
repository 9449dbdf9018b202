"""Injects leaks into real images, and counts the true and false positives of the leakage audit and of pHash.

    python benchmarks/leaks.py [--half tuning] [--no-labels] [--threads N] [--sets NAME ...] [--results DIRECTORY]

The images come from `data/`, and docs/evidence.md credits them.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from leaks_fixed_camera import Camera, crop_objects, generate_dataset
from leaks_injection import BASIC_KINDS, HARD_KINDS, inject_leak
from PIL import Image
from result_tables import ResultRow, add_results_option, report_table
from scipy.fft import dctn

from synthtrial.audit.leakage import find_leaks
from synthtrial.core.boxes import CXCYWH
from synthtrial.core.files import hash_file
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.operations import read
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.leakage import Leakage
from synthtrial.study.reading import Read

DATA_DIRECTORY = Path(__file__).resolve().parents[1] / "data"
VARIED_SOURCES = [
    *(f"construction-waste/{name}" for name in ("Aauto", "Bauto", "Amanual", "Atest", "Btest")),
    *("waste-isolated", "hands/indoor", "hands/plain-wall"),
    *("exports/roboflow-coco", "exports/labelimg-voc", "exports/labelme"),
]
# The source of the background for the tuning and the held-out half, the camera, and the number of test images, which
# is also that of clean training images.
FIXED_CAMERA_SETS = {
    "one ball": (("waste-tabletop", "hands/indoor"), Camera(640, (12, 14), (1, 1), distinct_object_count=1), 100),
    "small parts": (
        ("construction-waste/Btest", "exports/labelimg-voc"),
        Camera(640, (10, 30), (1, 4), distinct_object_count=20),
        100,
    ),
    "shaking mast": (
        ("exports/roboflow-coco", "cones-cubes"),
        Camera(640, (12, 24), (2, 6), distinct_object_count=3, shake_sigma=1.5),
        100,
    ),
    "specks": (("exports/labelimg-voc", "waste-tabletop"), Camera(3000, (12, 24), (1, 3), distinct_object_count=5), 20),
}
SET_NAMES = ["varied", "darts photos", "darts renders", *FIXED_CAMERA_SETS]  # The index of a set seeds its generator.
MAX_THROW_SECONDS = 20  # The real darts images show some throws two or three times within this interval.
SAME_BOX_TOLERANCE = 2  # pixels
VARIED_LEAKS_PER_KIND = 40
FIXED_CAMERA_LEAKS_PER_KIND = 12
MAX_PHASH_DISTANCE = 8  # bits
# The kinds of leak that each row of the manual's table pools.
KINDS_BY_ROW_TITLE = {
    "Copied, re-encoded or resized": ["copied", "re-encoded", "resized"],
    "Recolored, with noise": ["recoloured"],
    "Flipped, or rotated by a right angle": ["mirrored", "turned"],
    "Slightly rotated or cropped": ["tilted", "cropped"],
    "Pasted": ["pasted"],
    "All nine kinds above": BASIC_KINDS,
    "Flipped, slightly rotated, cropped and recolored at once": ["combined"],
    "Pasted, rotated and blended": ["blended"],
}


def compute_phash(path: str) -> np.ndarray:
    """Returns the 64-bit perceptual hash of the image at `path`, as booleans."""
    thumbnail = Image.fromarray(load_rgb(path)).convert("L").resize((32, 32), Image.Resampling.LANCZOS)
    low_frequencies = dctn(np.asarray(thumbnail, float))[:8, :8].ravel()
    return low_frequencies > np.median(low_frequencies)


def read_public_dataset(source: str) -> Dataset:
    """Reads the dataset in the subdirectory `source` of `DATA_DIRECTORY`."""
    spec = Read(read=[DATA_DIRECTORY / source], accept=["no_labels"])
    return read.build_dataset(spec, Context(source, None, DatasetStore(DATA_DIRECTORY)))


def split_by_hash(dataset: Dataset, is_held_out: bool) -> tuple[Dataset, Dataset]:
    """Returns test images and clean training images from the half of `dataset` that `is_held_out` selects by hash."""
    is_odd = pl.col("sha256").str.head(1).str.to_integer(base=16) % 2 == 1
    images = dataset.images.filter(is_odd == is_held_out).unique("sha256").sort("sha256")
    return dataset.with_images(images[::2]), dataset.with_images(images[1::2])


def split_by_throw(dataset: Dataset, is_held_out: bool) -> tuple[Dataset, Dataset]:
    """Returns test images and clean training images. `dataset` is too small to halve, so `is_held_out` swaps them."""
    timestamp = pl.col("path").str.extract(r"(\d{8}_\d{6})").str.to_datetime("%Y%m%d_%H%M%S")
    throw_index = (timestamp.diff().dt.total_seconds() > MAX_THROW_SECONDS).fill_null(False).cum_sum()
    images = dataset.images.sort("path")
    even = dataset.with_images(images.filter(throw_index % 2 == 0))
    odd = dataset.with_images(images.filter(throw_index % 2 == 1))
    return (even, odd) if is_held_out else (odd, even)


def deduplicate_renders(renders: Dataset) -> Dataset:
    """Returns `renders` with one image for each dart position. The generator repeated many, which are true copies."""
    boxes = renders.objects.sort("image_id")
    pixel_boxes = boxes.select(CXCYWH).to_numpy() * renders.images["width"][0]
    is_repeat = np.tril(np.abs(pixel_boxes[:, None] - pixel_boxes[None]).max(2) < SAME_BOX_TOLERANCE, -1).any(1)
    return renders.with_images(renders.images.join(boxes.filter(~is_repeat), on="image_id", how="semi"))


def build_image_sets(name: str, is_held_out: bool, varied: Dataset, output_directory: Path) -> tuple[Dataset, Dataset]:
    """Returns the test images and the clean training images of the set `name`."""
    if name == "varied":
        return split_by_hash(varied, is_held_out)
    if name == "darts photos":
        return split_by_throw(read_public_dataset("darts/photos"), is_held_out)
    if name == "darts renders":
        return split_by_hash(deduplicate_renders(read_public_dataset("darts/renders")), is_held_out)
    (tuning_source, held_out_source), camera, image_count = FIXED_CAMERA_SETS[name]
    rng = np.random.default_rng([SET_NAMES.index(name), is_held_out])
    backgrounds = read_public_dataset(held_out_source if is_held_out else tuning_source)
    background_path = backgrounds.images.sort("sha256")["path"][0]
    object_source, _ = split_by_hash(read_public_dataset("waste-tabletop"), is_held_out)
    objects = crop_objects(object_source, camera.distinct_object_count, rng)
    test = generate_dataset(background_path, objects, camera, image_count, output_directory / "test", rng)
    clean = generate_dataset(background_path, objects, camera, image_count, output_directory / "clean", rng)
    return test, clean


def generate_leaks(test: Dataset, backgrounds: Dataset, count_per_kind: int, output_directory: Path) -> Dataset:
    """Returns unlabeled near-duplicates of images of `test`, with their `kind` and `source` as metadata."""
    rng = np.random.default_rng(2026)
    ascending_boxes = test.objects.sort(pl.col("w") * pl.col("h"), *CXCYWH).select("image_id", *CXCYWH)
    largest_boxes = {image_id: tuple(box) for image_id, *box in ascending_boxes.iter_rows()}
    rows = []
    for kind in BASIC_KINDS + HARD_KINDS:
        for source in test.images[rng.permutation(len(test))[:count_per_kind]].iter_rows(named=True):
            path = output_directory / f"{len(rows)}.jpg"
            background_path = Path(backgrounds.images["path"][int(rng.integers(len(backgrounds)))])
            subject = largest_boxes.get(source["image_id"], (0.5, 0.5, 0.4, 0.4))
            inject_leak(kind, Path(source["path"]), subject, background_path, path, rng)
            file_columns = {"image_id": path.name, "path": str(path), "sha256": hash_file(path)}
            rows.append(file_columns | {"kind": kind, "source": source["path"]})
    return Dataset.from_tables(pl.DataFrame(rows), pl.DataFrame())


def evaluate_methods(
    test: Dataset, clean: Dataset, leaks: Dataset, threads: int
) -> Iterator[tuple[str, bool, bool, float]]:
    """Yields a row for each training image: its kind, whether the audit and pHash flag it, and the audit's CPU seconds.

    A leak counts as flagged only together with its source. The seconds are the mean over all images.
    """
    start_time = time.process_time()
    report = find_leaks({"leaky": leaks, "clean": clean}, {}, {"test": test}, [], Leakage(), threads)
    audit_seconds = time.process_time() - start_time
    hashes = {path: compute_phash(path) for dataset in (test, clean, leaks) for path in dataset.images["path"]}
    flagged_pairs = set(report.leaks.select("train_path", "eval_path").iter_rows())
    cases = [(kind, path, [source]) for kind, path, source in leaks.images.select("kind", "path", "source").rows()]
    cases += [("clean", path, test.images["path"]) for path in clean.images["path"]]
    for kind, path, sources in cases:
        is_flagged_by_audit = any((path, source) in flagged_pairs for source in sources)
        is_flagged_by_phash = any((hashes[path] != hashes[source]).sum() <= MAX_PHASH_DISTANCE for source in sources)
        yield kind, is_flagged_by_audit, is_flagged_by_phash, audit_seconds / len(hashes)


def print_table(results: pl.DataFrame, set_names: list[str]) -> None:
    """Prints `results` as a Markdown table, with a row for each kind of leak and a column for each of `set_names`."""
    columns = [(name, [name], "audit") for name in set_names]
    columns.append(("fixed cameras", [name for name in set_names if name != "varied"], "audit"))
    columns.append(("all", set_names, "audit"))
    columns.append(("all, by pHash", set_names, "phash"))
    rows = [(kind, [kind]) for kind in BASIC_KINDS]
    rows.append(("**all nine**", BASIC_KINDS))
    rows += [(kind, [kind]) for kind in HARD_KINDS]
    rows.append(("**clean, flagged**", ["clean"]))

    print(f"| Kind | {' | '.join(title for title, _, _ in columns)} |\n|{'---|' * (len(columns) + 1)}")
    for title, kinds in rows:
        cells = []
        for _, column_sets, method in columns:
            flags = results.filter(pl.col("kind").is_in(kinds), pl.col("set").is_in(column_sets))[method]
            cells.append(f"{flags.sum()} of {len(flags)}")
        print(f"| {title} | {' | '.join(cells)} |")
    times = results.group_by("set", maintain_order=True).agg(pl.col("seconds").first() * 1000)
    print("\nCPU ms per image:", ", ".join(f"{name} {milliseconds:.0f}" for name, milliseconds in times.iter_rows()))


def build_recall_rows(results: pl.DataFrame) -> list[ResultRow]:
    """Returns the fraction of the leaks in `results` that were flagged, for each entry of `KINDS_BY_ROW_TITLE`."""
    rows = []
    for title, kinds in KINDS_BY_ROW_TITLE.items():
        recalls = results.filter(pl.col("kind").is_in(kinds)).select(
            leak=pl.lit(title),
            varied_recall=pl.col("audit").filter(pl.col("set") == "varied").mean(),
            fixed_camera_recall=pl.col("audit").filter(pl.col("set") != "varied").mean(),
            recall=pl.mean("audit"),
            phash_recall=pl.mean("phash"),
        )
        rows += recalls.to_dicts()
    return rows


def build_false_positive_rows(results: pl.DataFrame) -> list[ResultRow]:
    """Returns how many of the clean images in `results` each method flagged."""
    clean = results.filter(kind="clean")
    flags_by_row = {
        ("synthtrial", "Varied scenes"): clean.filter(pl.col("set") == "varied")["audit"],
        ("synthtrial", "Fixed cameras"): clean.filter(pl.col("set") != "varied")["audit"],
        ("synthtrial", "All"): clean["audit"],
        ("pHash", "All"): clean["phash"],
    }
    return [
        {"method": method, "images": images, "image_count": len(flags), "flagged_count": flags.sum()}
        for (method, images), flags in flags_by_row.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=["held-out", "tuning"], default="held-out")
    parser.add_argument("--no-labels", action="store_true", help="hide the boxes from the audit")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--sets", nargs="+", choices=SET_NAMES, default=SET_NAMES)
    add_results_option(parser)
    arguments = parser.parse_args()
    is_held_out = arguments.half == "held-out"
    store = DatasetStore(DATA_DIRECTORY, {source: read_public_dataset(source) for source in VARIED_SOURCES})
    varied = store.merge_datasets(VARIED_SOURCES)
    _, backgrounds = split_by_hash(varied, is_held_out)
    rows = []
    for name in arguments.sets:
        with tempfile.TemporaryDirectory() as directory:
            test, clean = build_image_sets(name, is_held_out, varied, Path(directory))
            count_per_kind = VARIED_LEAKS_PER_KIND if name == "varied" else FIXED_CAMERA_LEAKS_PER_KIND
            leaks = generate_leaks(test, backgrounds, count_per_kind, Path(directory))
            if arguments.no_labels:
                test = test.with_boxes(pl.DataFrame())
                clean = clean.with_boxes(pl.DataFrame())
            rows += [(name, *row) for row in evaluate_methods(test, clean, leaks, arguments.threads)]
    results = pl.DataFrame(rows, ["set", "kind", "audit", "phash", "seconds"], orient="row")
    print_table(results, arguments.sets)
    report_table("leak_recall", build_recall_rows(results), arguments.results)
    report_table("leak_false_positives", build_false_positive_rows(results), arguments.results)


if __name__ == "__main__":
    main()
