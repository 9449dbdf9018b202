"""The features that Snakemake's users expect of a workflow, and the behavior of Snakemake that we rely on."""

import json
import os
import re
import shutil
import zipfile

import pytest
from builders import BIN, ROOT, read_result, run_command, run_study, write_tiny_study, write_yolo
from cluster import copy_workflow

from synthtrial.datasets.io import input_files
from synthtrial.study.reading import Read
from synthtrial.workflow.manifests import Change
from synthtrial.workflow.provenance import CHANGE_DESCRIPTIONS

CONSTANT_STUDY_KEYS = {"detectors": {"net": {"type": "constant", "box": [0.5, 0.5, 0.4, 0.4]}}}
PARENT_SNAKEFILE = """
rule mine:
    input: "results/trial/metrics.parquet"
    output: "copied.parquet"
    shell: "cp {{input}} {{output}}"

module trial:
    snakefile: {snakefile!r}
    config: {config}

use rule * from trial as trial_*
"""
INVOCATION_SNAKEFILE = """
import json
from synthtrial.workflow.internals import Invocation

invocation = Invocation(workflow)
invocation.set_default_cores(3)
invocation.set_resource_limit("slots", 2)
is_module = invocation.is_module

def write_state(wildcards):
    config_paths, config_keys = invocation.config
    state = {
        "is_module": is_module,
        "is_remote_job": invocation.is_remote_job,
        "is_dry_run": invocation.is_dry_run,
        "is_cluster": invocation.is_cluster,
        "has_software_deployment": invocation.has_software_deployment,
        "targets": sorted(invocation.targets),
        "config_keys": config_keys,
        "config_file_count": len(config_paths),
    }
    Path("state.json").write_text(json.dumps(state))
    return []

rule probe:
    input: write_state
    threads: 99
    shell: "echo {threads} > threads.txt"
"""
DEFAULT_INVOCATION_STATE = {
    "is_module": False,
    "is_remote_job": False,
    "is_dry_run": False,
    "is_cluster": False,
    "has_software_deployment": False,
    "targets": [],
    "config_keys": {},
    "config_file_count": 0,
}


def parse_rule_names(output):
    return set(re.findall(r"^(?:local)?(?:rule|checkpoint) (\w+):", output, re.MULTILINE))


def copy_checkout(directory):
    """Copies the workflow and the package into `directory`, and returns the environment that selects that copy."""
    shutil.copytree(ROOT / "src", copy_workflow(directory) / "src")
    return {"PYTHONPATH": str(directory / "src")}


def test_only_two_modules_use_the_attributes_of_snakemakes_workflow_object():
    paths = [*ROOT.glob("src/**/*.py"), *ROOT.glob("rules/*.smk"), *ROOT.glob("scripts/*.py"), ROOT / "Snakefile"]
    attributes = set()
    for path in paths:
        if path.name not in ("internals.py", "executor.py"):
            attributes.update(re.findall(r"(?<!synthtrial\.)\bworkflow\.([a-z_]+)", path.read_text()))
    assert attributes == {"cores"}


def test_the_invocation_describes_a_local_run_and_sets_the_limits(tmp_path):
    (tmp_path / "Snakefile").write_text(INVOCATION_SNAKEFILE)
    output = run_command("snakemake", cwd=tmp_path)
    assert json.loads((tmp_path / "state.json").read_text()) == DEFAULT_INVOCATION_STATE
    assert int((tmp_path / "threads.txt").read_text()) == 3
    assert '"slots", 2' in output


def test_the_invocation_describes_a_dry_run_for_a_cluster(tmp_path):
    (tmp_path / "Snakefile").write_text(INVOCATION_SNAKEFILE)
    (tmp_path / "one.yaml").write_text("a: 1")
    options = "-n --executor synthtrial-slurm -j 2 --configfile one.yaml --config bb=2 --sdm apptainer"
    run_command("snakemake", "probe", *options.split(), cwd=tmp_path)
    assert json.loads((tmp_path / "state.json").read_text()) == DEFAULT_INVOCATION_STATE | {
        "is_dry_run": True,
        "is_cluster": True,
        "has_software_deployment": True,
        "targets": ["probe"],
        "config_keys": {"bb": 2},
        "config_file_count": 1,
    }


@pytest.mark.parametrize("is_inline", [False, True], ids=["study file", "inline keys"])
def test_another_workflow_imports_this_one_as_a_module(tmp_path, is_inline):
    def write_parent(config):
        (tmp_path / "Snakefile").write_text(PARENT_SNAKEFILE.format(snakefile=str(ROOT / "Snakefile"), config=config))

    def run_parent(**options):
        return run_command("snakemake", "--cores", 2, cwd=tmp_path, **options)

    write_tiny_study(tmp_path, **(CONSTANT_STUDY_KEYS if is_inline else {"regimes": {"one": {"train": "first"}}}))
    write_parent({})
    assert '"study"' in run_parent(status=2)

    write_parent("__import__('yaml').safe_load(open('study.yaml'))" if is_inline else {"study": "study.yaml"})
    first_output = run_parent()
    assert {"mine", "trial_score_runs"} <= parse_rule_names(first_output)
    assert "trial_draw_report" not in first_output
    assert "Nothing to be done" in run_parent()

    (tmp_path / "held" / "labels" / "2_0.txt").write_text("")
    assert CHANGE_DESCRIPTIONS[Change.SOURCES] in run_command("synthtrial", "status", "results/trial", cwd=tmp_path)
    rule_names = parse_rule_names(run_parent())
    assert {"trial_read_held", "mine"} <= rule_names
    assert rule_names.isdisjoint({"trial_read_first", "trial_train"})
    expected_box_count = read_result(tmp_path, "datasets/held/boxes").height
    assert read_result(tmp_path, "support").filter(role="test")["boxes"][0] == expected_box_count


def test_snakemakes_report_shows_the_figures_with_their_captions(scored_study, tmp_path):
    run_study(scored_study[0], "--report", tmp_path / "report.zip")
    with zipfile.ZipFile(tmp_path / "report.zip") as archive:
        assert any(name.endswith("/contrasts.png") for name in archive.namelist())
        page = archive.read("report/report.html").decode()
    assert "Dots are seeds" in page
    assert "<u>yard" not in page


def test_a_change_to_the_reports_code_reruns_only_the_rendering_rules(tmp_path):
    environment = copy_checkout(tmp_path)
    write_tiny_study(tmp_path, **CONSTANT_STUDY_KEYS)
    run_study(tmp_path, env=environment)
    template_path = tmp_path / "src/synthtrial/report/templates/page.html"
    template_path.write_text(template_path.read_text().replace("<body>", "<body>Edited"))
    assert parse_rule_names(run_study(tmp_path, env=environment)) == {"draw_audit", "draw_report", "all"}
    assert "Edited" in (tmp_path / "results/trial/report.html").read_text()


def test_a_dataset_layout_is_discovered_again_only_after_a_change(tmp_path, monkeypatch):
    directory = write_yolo(tmp_path / "data" / "set", 3, 0)
    for name in ("images", "labels"):
        shutil.copytree(directory / name, directory / name / "train")
    moved_labels = shutil.move(directory / "labels" / "train", tmp_path / "moved")
    (tmp_path / "memos").mkdir()
    scanned_paths = []
    discover_scopes = input_files.discover_scopes

    def record_discovery(path, spec):
        scanned_paths.append(path)
        return discover_scopes(path, spec)

    def get_state():
        return input_files.get_input_states(Read(read=directory / "images" / "train"), tmp_path / "memos" / "memo")

    monkeypatch.setattr(input_files, "discover_scopes", record_discovery)
    states = [get_state()]
    assert get_state() == states[0]
    assert len(scanned_paths) == 1
    for apply_change in (
        lambda: shutil.move(moved_labels, directory / "labels" / "train"),
        lambda: (directory / "labels" / "train" / "0_0.txt").write_text(""),
        lambda: shutil.copy(directory / "images" / "0_0.png", directory / "images" / "train" / "new.png"),
        lambda: (directory / "data.yaml").write_text("names: [a, b]"),
    ):
        apply_change()
        states.append(get_state())
    assert len(set(states)) == 5
    assert len(scanned_paths) == 5


def test_the_libraries_of_a_job_obey_the_thread_limit(tmp_path):
    environment = copy_checkout(tmp_path)
    with (tmp_path / "scripts" / "build_dataset.py").open("a") as script:
        script.write("import cv2, polars; print('threads', polars.thread_pool_size(), cv2.getNumThreads())")
    write_tiny_study(tmp_path, **CONSTANT_STUDY_KEYS)
    assert "threads 1 1" in run_study(tmp_path, "read_first", "--cores", 1, env=environment)


def test_two_gpus_run_their_jobs_concurrently(tmp_path):
    """A mock of nvidia-smi lists two GPUs. The detector's program waits until all four runs have started."""
    mock_path = tmp_path / "bin" / "nvidia-smi"
    mock_path.parent.mkdir()
    mock_path.write_text("#!/bin/sh\necho 'GPU 0: A (UUID: GPU-a)'; echo 'GPU 1: A (UUID: GPU-b)'")
    mock_path.chmod(0o755)
    script = (
        "echo $CUDA_VISIBLE_DEVICES > started.$3; for _ in $(seq 600); do [ $(ls started.* | wc -l) = 4 ] && "
        'echo [] > "$2" && exit; sleep 0.1; done'
    )
    write_tiny_study(
        tmp_path,
        detectors={"net": {"type": "command", "run": ["sh", "-c", script, "{train}", "{images}", "{out}", "{seed}"]}},
        regimes={"one": {"train": "first"}},
        seeds=[0, 1, 2, 3],
        runs_per_gpu=2,
    )
    environment = {"PATH": f"{mock_path.parent}:{BIN}:{os.environ['PATH']}", "TMPDIR": str(mock_path.parent)}
    output = run_study(tmp_path, "metrics", "--cores", 8, env=environment)
    assert re.search(r'"gpu_\w+", 4', output)
    assert output.count("threads: 2\n    resources") >= 4
    visible_gpus = sorted(path.read_text().strip() for path in tmp_path.glob("started.*"))
    assert visible_gpus == ["GPU-a", "GPU-a", "GPU-b", "GPU-b"]
    assert len(list(tmp_path.glob("results/trial/benchmarks/train/net/one/*.tsv"))) == 4
