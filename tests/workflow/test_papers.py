"""The papers' study files, on mock datasets of the same layout and size. They show rectangles, not the papers' data."""

import re
import shutil
from collections import Counter, defaultdict

import polars as pl
import pytest
from builders import ROOT, parse_jobs, read_result, run_command, run_study, write_tiny_study, write_yolo
from PIL import Image

from synthtrial.audit.gate import require_clean_audit
from synthtrial.core.results import Results

PLANNED_TRAINING = re.compile(
    r"^To train: (\w+)/(\w+)/seed-\d+(?:-fold-\d+)?(\S*) on .*?(?:\((\d+) images\))?$", re.MULTILINE
)


def copy_study(directory, name):
    """Copies the shipped study `name` into `directory`, and returns a function that runs it."""
    (directory / "config").mkdir()
    shutil.copy(ROOT / "config" / f"{name}.yaml", directory / "config")

    def run_copy(*arguments):
        return run_command("synthtrial", "run", f"config/{name}.yaml", *arguments, cwd=directory)

    return run_copy


def parse_planned_runs(output):
    """Returns the image count of each seed and fold in a dry run's `output`, by detector and regime with stage.

    A count is None if its dataset is not built yet.
    """
    image_counts = defaultdict(list)
    for detector, regime, stage, image_count in PLANNED_TRAINING.findall(output):
        image_counts[detector, regime + stage].append(int(image_count) if image_count else None)
    return dict(image_counts)


def test_the_label_collapse_study_plans_the_papers_runs_and_detects_the_collapse(tmp_path):
    run_paper_study = copy_study(tmp_path, "label-collapse")
    data_directory = tmp_path / "data" / "piles"
    corpus = write_yolo(data_directory / "synthetic", 3200, 0, ["pile"], size=(40, 32))
    shutil.copytree(corpus / "labels", tmp_path / "true")
    for label_path in (corpus / "labels").iterdir():
        label_path.write_text("0 0.5 0.5 0.315 0.525\n")
    shutil.copytree(
        corpus / "images", corpus / "images" / ".ipynb_checkpoints", ignore=lambda _, names: sorted(names)[9:]
    )
    cell_rows = "".join(f"0_{index}.png,{index % 8:02},{index // 8 % 4}\n" for index in range(3200))
    (data_directory / "cells.csv").write_text(f"file,scene,material\n{cell_rows}")
    write_yolo(data_directory / "real19", 19, 1, ["steel", "concrete", "H-beam", "timber"])
    write_yolo(data_directory / "test56", 56, 2, ["pile"])
    write_yolo(data_directory / "test90-52", 52, 3, ["pile"])

    # The subset is frozen first, and then gets its corrected labels.
    run_paper_study("sample_subset")
    results = Results(tmp_path / "results" / "label-collapse")
    (data_directory / "corrected").mkdir()
    for image_path in (results.directory / "frozen" / "subset" / "images").iterdir():
        shutil.copy(tmp_path / "true" / f"{image_path.stem}.txt", data_directory / "corrected")
    run_counts = Counter()
    for (detector, _), image_counts in parse_planned_runs(run_paper_study("-n")).items():
        run_counts[detector] += len(image_counts)
    assert run_counts == {"yolo": 15, "rcnn": 6}

    run_paper_study("audit")
    findings = pl.read_parquet(results.get_table_path("audit/findings"))
    require_clean_audit(findings, results.report)
    errors = findings.filter(severity="error").select("kind", "dataset", "stops")
    assert errors.rows() == [("label_collapse", "corpus", False)]
    measures = pl.read_parquet(results.get_table_path("audit/measures"))
    sizes = dict(measures.filter(measure="images").select("dataset", "value").rows())
    expected_sizes = {"corpus": 3200, "quality_control": 64, "F0": 320, "P1": 320, "C1": 320, "CAll": 320}
    assert {name: sizes[name] for name in expected_sizes} == expected_sizes


@pytest.fixture
def run_campus_study(tmp_path):
    """A function that runs the added-images study on mock data."""
    data_directory = tmp_path / "data" / "campus"
    class_counts = Counter(glass=8, metal=28, paper=34, plastic=78)
    classes = list(class_counts)
    image_classes = class_counts.elements()
    location_rows = ["file,location"]
    for seed, image_count in enumerate((32, 38, 78), 1):
        names = [*classes[seed:], "food", *classes[:seed]]  # Each batch numbers the classes differently.
        batch_directory = write_yolo(data_directory / f"batch{seed}", image_count, seed, names)
        label_paths = sorted((batch_directory / "labels").iterdir())
        for label_path in label_paths:
            coordinates = label_path.read_text().splitlines()[0][2:]
            label_path.write_text(f"{names.index(next(image_classes))} {coordinates}\n")
            location_rows.append(f"{label_path.stem}.png,place {seed}")
        for label_path in label_paths[:3]:  # Nine more images show only food.
            stem = f"food{label_path.stem}"
            Image.effect_noise((80, 64), 60).save(batch_directory / "images" / f"{stem}.png")
            label_path.with_stem(stem).write_text(f"{names.index('food')} 0.5 0.5 0.2 0.2\n")
            location_rows.append(f"{stem}.png,place {seed}")
    (data_directory / "locations.csv").write_text("\n".join(location_rows))
    for seed, (name, image_count) in enumerate((("isolated", 97), ("replaced", 100), ("transformed", 498)), 4):
        write_yolo(data_directory / name, image_count, seed, classes)
    return copy_study(tmp_path, "added-images")


def test_the_added_images_study_plans_the_papers_training_sets(run_campus_study, tmp_path):
    repeated_runs = parse_planned_runs(run_campus_study("-n"))
    assert len(repeated_runs["yolo", "real_only"]) == 5 * 4
    assert len(repeated_runs["yolo", "staged_pool.stage-1"]) == 1

    study_path = tmp_path / "config/added-images.yaml"
    study_path.write_text(study_path.read_text().replace(", repeats: 5", ""))  # The paper has a single split.
    sample_names = ("added25", "added50", "added100", "added200", "half", "quarter")
    run_campus_study(*(f"sample_{name}" for name in sample_names))
    four_seed_sizes = {"real_only": 86, "mix25": 108, "replaced": 186, "isolated": 183, "combined": 283}
    four_seed_sizes["full_pool"] = 781
    four_seed_sizes["with_hands"] = None  # The mock images have no hands to cut out, so that dataset is not built.
    one_seed_sizes = {"mix50": 129, "mix100": 172, "mix200": 258, "half_real": 129, "quarter_real": 108}
    one_seed_sizes |= {"staged_pool.stage-1": 695, "staged_replaced.stage-1": 100, "staged_isolated.stage-1": 97}
    one_seed_sizes |= {f"staged_{name}.stage-2": 86 for name in ("pool", "replaced", "isolated", "frozen")}
    expected = {("yolo", name): [size] * 4 for name, size in four_seed_sizes.items()}
    expected |= {("yolo", name): [size] for name, size in one_seed_sizes.items()}
    assert parse_planned_runs(run_campus_study("-n")) == expected


def test_cutouts_from_test_images_stop_the_study_before_training(tmp_path, public_data):
    """This is the experiment that the added-images paper discarded, with the real MediaPipe."""
    datasets = {
        "photos": {"read": public_data / "hands" / "indoor", "class_map": {"*": "a"}},
        "objects": {"read": write_yolo(tmp_path / "objects", 12, 0, size=(240, 200))},
        "held": {"add_hands": "objects", "cutouts_from": "photos"},
    }
    write_tiny_study(tmp_path, datasets=datasets, regimes={"one": {"train": "held"}}, test=["photos.test"])
    output = run_study(tmp_path, status=1)
    assert "results/trial/audit/report.html" in output
    assert not (tmp_path / "results/trial/plan.json").exists()
    assert parse_jobs(output) == ([], [])
    leaks = read_result(tmp_path, "audit/leaks").filter(kind="shared_parent", stops=True)
    assert leaks.height > 0
    assert all("/indoor/test/" in path for path in leaks["eval_path"])
