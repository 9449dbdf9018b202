"""Which findings stop a study, and what the standalone audit reports."""

import json
import re
import shutil

import polars as pl
import pytest
from builders import parse_jobs, read_result, run_command, run_study, write_study, write_tiny_study, write_yolo

from synthtrial.audit import standalone
from synthtrial.audit.gate import require_clean_audit
from synthtrial.audit.study import audit_study
from synthtrial.cli import main
from synthtrial.core.errors import UserError
from synthtrial.core.results import Results
from synthtrial.core.tables import Tables, read_table
from synthtrial.datasets.building import build_and_save_dataset
from synthtrial.datasets.context import Context
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.leakage import Leakage
from synthtrial.workflow.study_loading import open_study


def collapse_labels(directory):
    for label_file in (directory / "labels").iterdir():
        label_file.write_text("0 0.5 0.5 0.315 0.525\n")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    collapse_labels(write_yolo(directory / "export" / "train", 24, 0))
    write_yolo(directory / "export" / "test", 6, 1)
    write_yolo(directory / "varied", 24, 2)
    return directory


def run_audit(directory, data, datasets, train, test="export.test"):
    datasets = {"export": {"read": data / "export"}, "varied": {"read": data / "varied"}} | datasets
    detectors = {"net": {"type": "ultralytics"}}
    study_file = write_study(
        directory, datasets=datasets, detectors=detectors, regimes={"r": {"train": train}}, test=test
    )
    design = open_study(study_file).design
    results = Results(directory / "results")
    for name in design.purposes:
        context = Context(name, tuple(design.classes), DatasetStore(results.datasets))
        build_and_save_dataset(design.datasets[name], context)
    Tables.from_results(results).write_tables(audit_study(design, DatasetStore(results.datasets), results, 1))
    return results


@pytest.mark.parametrize(
    ("datasets", "train", "test", "stops"),
    [
        ({}, "varied", "export.test", False),
        ({}, "export.train", "export.test", True),
        ({}, "varied", "export.train", True),
        ({"few": {"sample": "export.train", "n": 3}}, ["varied", "few"], "export.test", True),
        ({"warped": {"transform": "export.train", "effects": "warp"}}, "warped", "export.test", True),
        ({"fixed": {"template": "export.train", "box": [0.5, 0.5, 0.3, 0.3]}}, "fixed", "export.test", False),
        (
            {"fixed": {"template": "varied", "box": [0.5, 0.5, 0.3, 0.3]}, "m": {"merge": ["fixed", "export.train"]}},
            "m",
            "export.test",
            True,
        ),
    ],
    ids=["unused", "trained", "tested", "sampled", "derived", "template", "beside a template"],
)
def test_collapsed_labels_stop_a_study_only_where_they_are_used(tmp_path, data, datasets, train, test, stops):
    findings = read_table(run_audit(tmp_path, data, datasets, train, test).get_table_path("audit/findings"))
    assert findings.filter(kind="label_collapse").select("severity", "dataset", "stops").rows() == [
        ("error", "export", stops)
    ]
    assert findings["stops"].sum() == stops


def test_a_study_can_accept_collapsed_labels(tmp_path, data):
    results = run_audit(
        tmp_path, data, {"export": {"read": data / "export", "accept": "label_collapse"}}, "export.train"
    )
    require_clean_audit(Tables.from_results(results)["audit/findings"], results.report)
    assert read_table(results.get_table_path("audit/roles"))["labels"].to_list() == ["collapsed", "passed"]


def test_backgrounds_from_test_images_stop_a_study(tmp_path, data, public_data):
    datasets = {
        "objects": {"read": public_data / "waste-isolated", "class_map": {"*": "a"}},
        "few": {"sample": "objects", "n": 4},
        "tabletop": {"read": public_data / "waste-tabletop" / "valid", "class_map": {"*": "a"}},
        "pasted": {"replace_background": "few", "backgrounds": "tabletop"},
    }
    with pytest.raises(UserError, match="shared_parent"):
        require_clean_audit(
            Tables.from_results(run_audit(tmp_path, data, datasets, "pasted", "tabletop"))["audit/findings"], tmp_path
        )


def test_a_leak_stops_training_until_it_is_excluded_or_accepted(tmp_path):
    write_tiny_study(tmp_path)
    for subdirectory, suffix in (("images", "png"), ("labels", "txt")):
        shutil.copy(
            tmp_path / "held" / subdirectory / f"2_3.{suffix}", tmp_path / "second" / subdirectory / f"stray.{suffix}"
        )
    output = run_study(tmp_path, status=1)
    assert read_result(tmp_path, "audit/findings").filter("stops")["kind"].to_list() == ["leak"]
    assert "audit/report.html" in output
    assert "stray.png" in output
    assert "Traceback" not in output
    assert parse_jobs(output) == ([], [])
    assert "data:image/jpeg" in (tmp_path / "results/trial/audit/report.html").read_text()

    shutil.copy(tmp_path / "results/trial/audit/exclude.csv", tmp_path)
    datasets = {
        "first": {"read": "first"},
        "second": {"read": "second", "exclude": "exclude.csv"},
        "held": {"read": "held"},
    }
    write_tiny_study(tmp_path, datasets=datasets)
    assert re.search(r"net/two/seed-0\D+6 images", run_study(tmp_path, "plan"))
    assert read_result(tmp_path, "audit/leaks").is_empty()

    constant = {"box": {"type": "constant", "box": [0.5, 0.5, 0.4, 0.4]}}
    write_tiny_study(tmp_path, detectors=constant, leakage={"allow": [["stray.png", "2_3.png"]]})
    run_study(tmp_path)
    summary = json.loads((tmp_path / "results/trial/summary.json").read_text())
    assert summary["limitations"]["allowed_leak_count"] == 1
    assert summary["limitations"]["leaked_eval_sets"] == ["held"]
    assert "accepted_leak" in [confound["kind"] for confound in summary["contrasts"][0]["confounds"]]


def run_audit_command(path, output_directory, *options):
    return main(["audit", str(path), "--out", str(output_directory), *map(str, options)])


def test_command_exits_with_0_for_a_clean_dataset(tmp_path, data):
    assert run_audit_command(data / "varied", tmp_path, "--against", data / "export" / "test") == 0
    assert {path.name for path in (tmp_path / "datasets").iterdir()} == {"data", "against"}


def test_command_exits_with_1_and_prints_the_error_for_collapsed_labels(tmp_path, data, capsys):
    assert run_audit_command(data / "export", tmp_path) == 1
    errors = pl.read_parquet(tmp_path / "audit/findings.parquet").filter(severity="error")
    assert errors["kind"].to_list() == ["label_collapse"]
    assert errors["message"].item() in capsys.readouterr().out


def test_command_exits_with_1_for_leaks_and_the_report_needs_no_datasets(tmp_path, data):
    output_directory = tmp_path / "audit"
    assert run_audit_command(data / "varied", output_directory, "--against", data / "varied") == 1
    assert pl.read_parquet(output_directory / "audit/leaks.parquet")["kind"].to_list() == ["same_bytes"] * 24
    expected_report = (output_directory / "report.html").read_bytes()
    shutil.rmtree(output_directory / "datasets")
    run_command("synthtrial", "report", "audit", cwd=tmp_path)
    assert (output_directory / "report.html").read_bytes() == expected_report


def test_command_exits_with_2_for_invalid_arguments(tmp_path, data, capsys):
    assert run_audit_command(tmp_path / "absent", tmp_path / "audit") == 2
    assert "absent" in capsys.readouterr().err
    assert run_audit_command(data / "varied", tmp_path / "audit", "--set", "against.format=coco") == 2
    assert "--against" in capsys.readouterr().err


def test_unreadable_files_are_findings_of_the_command(tmp_path):
    directory = write_yolo(tmp_path / "set", 5, 0)
    (directory / "images" / "0_1.png").write_bytes(b"not an image")
    (directory / "labels" / "0_2.txt").write_text("0 0.5 0.5 0.2 0.2\n0 40 30 12 12\n")
    assert main(["audit", str(directory), "--out", str(tmp_path / "out")]) == 1
    errors = pl.read_parquet(tmp_path / "out/audit/findings.parquet").filter(severity="error")
    assert {(file.rpartition("/")[2], line) for file, line in errors.select("file", "line").rows()} >= {
        ("0_1.png", None),
        ("0_2.txt", 2),
    }


@pytest.mark.parametrize(("path", "depth"), [("varied", "quick"), ("export/train", "quick"), ("export", "thorough")])
def test_near_duplicate_search_is_quick_only_for_a_pure_training_set(tmp_path, data, monkeypatch, path, depth):
    depths = []

    def record_depth(dataset, requested_depth, *_):
        depths.append(requested_depth)
        return dataset

    monkeypatch.setattr(standalone, "group_near_duplicates", record_depth)
    spec = standalone.parse_read_spec({"read": data / path}, [])
    against = standalone.parse_read_spec({"read": data / "export" / "test"}, [])
    standalone.audit_paths(spec, against, Results(tmp_path), 1, 64, Leakage())
    assert depths == [depth, "thorough"]
