"""The pinned dependencies, and the imports that parsing the workflow needs."""

import sys

from builders import ROOT, run_command, write_tiny_study
from ruamel.yaml import YAML


def test_conda_and_pip_pin_the_same_versions():
    lines = (ROOT / "envs" / "requirements.txt").read_text().splitlines()
    expected_pins = [line for line in lines if not line.startswith("#")]
    assert YAML().load(ROOT / "envs" / "synthtrial.yaml")["dependencies"][-1]["pip"] == expected_pins


def test_parsing_the_workflow_imports_no_heavy_library_and_has_no_rule_of_the_demo(tmp_path):
    write_tiny_study(tmp_path)
    arguments = ("-X", "importtime", "-m", "snakemake", "--snakefile", ROOT / "Snakefile", "--configfile", "study.yaml")
    lines = run_command(sys.executable, *arguments, "--list-rules", cwd=tmp_path).splitlines()
    imported_modules = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}
    assert "synthtrial.workflow.context" in imported_modules
    assert imported_modules.isdisjoint({"torch", "polars", "cv2", "matplotlib"})
    dataset_rules = sorted(line for line in lines if line.startswith(("read_", "simulate_")))
    assert dataset_rules == ["read_first", "read_held", "read_second"]
