"""`init` turns a synthetic and a real dataset into a study that runs."""

import json
import re
import shlex
import shutil
import socket

import pytest
from builders import ROOT, build_labeled_dataset, read_dataset, run_command, write_coco, write_yolo

from synthtrial.cli.init import budget
from synthtrial.cli.init.classes import match_classes
from synthtrial.cli.init.splits import choose_split
from synthtrial.cli.init.study import initialize_study
from synthtrial.core.cache import Cache
from synthtrial.core.errors import UserError
from synthtrial.workflow.resources import estimate_runs_per_gpu
from synthtrial.workflow.study_loading import open_study


def build_dataset_with_classes(names):
    return build_labeled_dataset([[(name, 0.5, 0.5, 0.1, 0.1) for name in names]])


def read_tutorial_commands():
    commands = []
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        commands += [shlex.split(line) for line in block.splitlines()]
    return commands


@pytest.fixture
def initialize(tmp_path, monkeypatch):
    """A function that runs `init` without timing a detector, and returns its output and the design of the study."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(budget, "_measure_step_seconds", lambda *_: 0.5)

    def run_init(synthetic_path, real_path, *settings, force_gpu=False):
        paths = {"synthetic": [synthetic_path], "real": [real_path]}
        output = "\n".join(initialize_study(tmp_path / "study.yaml", paths, settings, force_gpu))
        return output, open_study(tmp_path / "study.yaml").design

    return run_init


def test_the_tutorials_commands_produce_a_report(tmp_path):
    write_yolo(tmp_path / "renders", 8, 0, ("Darts",))
    write_coco(tmp_path / "photos", 9, 1, {3: "dart"})
    audit_command, init_command, study_command, dry_run_command, rerun_command = read_tutorial_commands()
    study_path = tmp_path / "study.yaml"
    results_directory = tmp_path / "results" / "study"
    assert run_command(*audit_command, cwd=tmp_path).rstrip().endswith("report.html")
    assert re.search(r"study\.yaml: 21 .* about \d", run_command(*init_command, cwd=tmp_path))
    study_text = study_path.read_text()
    assert "study.yaml" in run_command(*init_command, cwd=tmp_path, status=2)
    assert study_path.read_text() == study_text

    study_text = study_text.replace("bf16", "fp32").replace("steps: 200", "steps: 1").replace("[0, 1, 2]", "[0, 1]")
    study_path.write_text(study_text)
    with socket.socket() as proxy:  # It does not listen, and so refuses every connection.
        proxy.bind(("127.0.0.1", 0))
        environment = {"https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": "", "NO_PROXY": ""}
        error_output = run_command(*study_command, cwd=tmp_path, status=1, env=environment)
    (suggested_setting,) = re.findall(r"^ +(weights: \w+)$", error_output, re.MULTILINE)
    assert "Error in rule" not in error_output
    assert "logs/snakemake.log" in error_output
    study_path.write_text(study_text.replace("weights: imagenet", suggested_setting))

    output = run_command(*study_command, cwd=tmp_path)
    assert len(output.splitlines()) <= 80
    assert "rule " not in output
    assert "Training: " in output
    assert (results_directory / "tables" / "summary.txt").read_text() in output
    assert output.splitlines()[-1] == f"Report: {results_directory}/report.html"
    assert json.loads((results_directory / "summary.json").read_text())["gain"] is not None
    log_text = (results_directory / "logs" / "snakemake.log").read_text()
    assert re.findall(r"wildcards: run=\S+/seed-(\d)", log_text) == ["0"] * 7 + ["1"] * 7
    assert str(tmp_path) not in (results_directory / "report.html").read_text()

    study_path.write_text(re.sub(r"# (worth|diagnose):", r"\1:", study_path.read_text()))
    dry_run_output = run_command(*dry_run_command, cwd=tmp_path)
    assert "`worth`" in dry_run_output
    assert "`diagnose`" in dry_run_output
    assert rerun_command == study_command


@pytest.mark.parametrize(
    ("synthetic_names", "real_names", "expected_map", "reported_terms"),
    [
        (
            ["Traffic_Cones", "boxes", "glass"],
            ["box", "glass", "traffic cone"],
            {"Traffic_Cones": "traffic cone", "boxes": "box"},
            ["'Traffic_Cones'", "'boxes'"],
        ),
        (["object"], ["dart"], {"object": "dart"}, ["'object'", "'dart'"]),
        (["car", "dog"], ["cart", "dog"], {"car": None}, ["'car'", "'cart'"]),
        (["dog"], ["cat", "dog"], {}, ["cat"]),
        (["0", "1"], ["0", "1"], {}, ["ids"]),
    ],
)
def test_only_spellings_of_one_word_are_matched(synthetic_names, real_names, expected_map, reported_terms):
    match = match_classes(build_dataset_with_classes(synthetic_names), build_dataset_with_classes(real_names), {})
    assert match.names == real_names
    assert match.class_map == expected_map
    notices = " ".join(match.messages[1:])  # The first message only lists the classes.
    for term in reported_terms:
        assert term in notices


def test_names_and_paths_are_quoted_in_the_study_file(tmp_path, initialize):
    names = ("no", "a: b # c", "{x}")
    synthetic_path = write_yolo(tmp_path / "re: [nders]", 4, 0, ("other", *names[1:]))
    real_path = write_yolo(tmp_path / "#1", 9, 1, names)
    _, design = initialize(synthetic_path, real_path, "synthetic.class_map={other: 'No'}")
    assert design.classes == sorted(names)
    assert design.datasets["synthetic"].read == [synthetic_path]
    assert design.datasets["synthetic"].class_map["other"] == "no"


def test_a_study_for_an_absent_gpu_has_the_gpu_settings_and_no_time_estimate(tmp_path, initialize, monkeypatch):
    monkeypatch.setattr(budget, "list_visible_gpus", list)
    output, design = initialize(write_yolo(tmp_path / "s", 4, 0), write_yolo(tmp_path / "r", 9, 1), force_gpu=True)
    assert design.detectors["net"].model == "yolov8n.pt"
    assert design.folds.count == 5
    assert not re.search(r"about \d", output)


def test_an_ambiguous_dataset_is_rejected_with_a_setting_that_resolves_it(tmp_path, initialize):
    synthetic_path = write_yolo(tmp_path / "s", 4, 0, ("x", "y"))
    real_path = write_yolo(tmp_path / "r", 8, 1)
    (real_path / "labels/1_0.txt").unlink()
    with pytest.raises(UserError, match=r"(?s)1 of its 8.*--set real\.accept=no_labels"):
        initialize(synthetic_path, real_path)
    with pytest.raises(UserError, match=r"synthetic\.class_map"):
        initialize(synthetic_path, real_path, "real.accept=no_labels")
    assert not (tmp_path / "study.yaml").exists()
    _, design = initialize(synthetic_path, real_path, "real.accept=no_labels", "synthetic.class_map={x: a, y: b}")
    assert design.datasets["real"].accept == ["no_labels"]


@pytest.mark.parametrize(
    ("test_image_count", "has_leak", "expected_test"),
    [(30, False, "real.test"), (30, True, "photos.test"), (10, False, "photos.test")],
)
def test_an_existing_split_is_kept_only_if_it_is_large_and_has_no_leak(
    tmp_path, initialize, test_image_count, has_leak, expected_test
):
    train_directory = write_yolo(tmp_path / "real" / "train", 6, 1)
    test_directory = write_yolo(tmp_path / "real" / "test", test_image_count, 2)
    if has_leak:
        shutil.copy(test_directory / "images/2_0.png", train_directory / "images/copy.png")
        shutil.copy(test_directory / "labels/2_0.txt", train_directory / "labels/copy.txt")
    output, design = initialize(write_yolo(tmp_path / "s", 4, 0), tmp_path / "real")
    assert design.tests == [expected_test]
    assert ("not used" in output) == (expected_test == "photos.test")


def test_a_large_real_dataset_gets_a_single_split():
    choice = choose_split(build_labeled_dataset([[("a", 0.5, 0.5, 0.1, 0.1)]] * 200), False, 1, Cache())
    assert choice.split == {"fractions": {"train": 0.7, "test": 0.3}}
    assert choice.test_unit_count == 60


@pytest.mark.parametrize(
    ("box_size", "on_gpu", "expected_image_size"),
    [(0.5, False, 160), (0.06, False, 480), (0.01, False, 640), (0.01, True, 1024)],
)
def test_small_objects_get_a_larger_input_size(box_size, on_gpu, expected_image_size):
    dataset = build_labeled_dataset([[("a", 0.5, 0.5, box_size, box_size)]], width=[1000], height=[750])
    image_size, _ = budget._choose_image_size(dataset, on_gpu)
    assert image_size == expected_image_size


@pytest.mark.parametrize(
    ("gpu_memory_mb", "image_size", "core_count", "expected_run_count"),
    [(81_000, 640, 16, 4), (11_000, 640, 16, 2), (11_000, 1280, 16, 1), (81_000, 640, 6, 2), (0, 640, 16, 1)],
)
def test_runs_per_gpu_is_limited_by_memory_and_cores(gpu_memory_mb, image_size, core_count, expected_run_count):
    assert estimate_runs_per_gpu(gpu_memory_mb, image_size, core_count) == expected_run_count


def test_the_cpu_detector_can_be_timed_in_bf16(tmp_path):
    dataset = read_dataset(write_yolo(tmp_path / "set", 4, 0), "ab")
    assert budget._measure_step_seconds(budget.CPU_DETECTOR | {"imgsz": 64, "precision": "bf16"}, dataset, False) > 0
