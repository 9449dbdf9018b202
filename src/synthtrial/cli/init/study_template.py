"""The text of the study file that `init` writes."""

import io
import os
import re
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from synthtrial.cli.init.budget import TrainingBudget
from synthtrial.cli.init.splits import SplitChoice
from synthtrial.study.reading import Read

STUDY_TEMPLATE = """\
# Does the synthetic data improve object detection on real images? Paths are relative to this file.
name: {name}
classes: {classes}
seeds: {seeds}   # Each regime is trained once per seed. More seeds narrow the confidence intervals.

datasets:
  synthetic: {synthetic}
  real: {real}
{split_line}
detectors:
  net:
{detector_lines}
regimes:   # The training data to compare. Each regime gets the same number of steps.
  real_only: {{train: {train}}}
  synthetic_only: {{train: synthetic}}
  mixed: {{mix: {{{train}: 0.5, synthetic: 0.5}}}}   # Sampling weights.

test: [{test}]
baseline: real_only
{runs_per_gpu_line}
# Uncomment to estimate the real-image equivalent of the synthetic data. It adds {worth} training runs.
# worth: {{synthetic: synthetic, real: {train}}}

# Uncomment to find the causes of the sim-to-real domain gap, and repair them. It adds about {diagnose} training runs.
# diagnose: {{synthetic: synthetic, real: {train}}}
"""
DETECTOR_COMMENTS = {
    "imgsz": "The longer side of the input, chosen from the size of your objects.",
    "steps": "Optimizer steps. More steps train longer, and usually raise mAP.",
}
EXPERIMENT_RUN_COUNTS = {"worth": 6, "diagnose": 11}  # For each seed and fold.


def derive_study_name(study_path: Path) -> str:
    """Returns a valid `name` for the study file at `study_path`."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", study_path.stem)[:64].strip("-_") or "study"


def render_study(
    study_path: Path, specs: dict[str, Read], classes: list[str], split: SplitChoice, budget: TrainingBudget
) -> str:
    """Returns the YAML text of a study.

    Args:
        study_path: Where the file will be written. It determines the name, and the base of relative paths.
        specs: The settings for reading each dataset, under the keys `synthetic` and `real`.
        classes: The study's classes.
        split: How the real dataset is divided.
        budget: The detector and the seeds.
    """
    directory = study_path.absolute().parent.resolve()
    split_line = ""
    if split.split:
        split_keys = _to_inline_yaml({"split": "real"} | split.split)
        split_line = f"  photos: {split_keys}   # The images of one independent group stay in one split.\n"
    runs_per_gpu_line = ""
    if budget.runs_per_gpu > 1:
        runs_per_gpu_line = f"runs_per_gpu: {budget.runs_per_gpu}   # Chosen from the GPU's memory.\n"
    repeat_count = len(budget.seeds) * split.fold_count
    return STUDY_TEMPLATE.format(
        name=_to_inline_yaml([derive_study_name(study_path)])[1:-1],
        classes=_to_inline_yaml(classes),
        seeds=budget.seeds,
        synthetic=_to_inline_yaml(_serialize_read_spec(specs["synthetic"], directory)),
        real=_to_inline_yaml(_serialize_read_spec(specs["real"], directory)),
        split_line=split_line,
        detector_lines="".join(_format_detector_line(key, value) for key, value in budget.detector.items()),
        train=split.train,
        test=split.test,
        runs_per_gpu_line=runs_per_gpu_line,
        worth=EXPERIMENT_RUN_COUNTS["worth"] * repeat_count,
        diagnose=EXPERIMENT_RUN_COUNTS["diagnose"] * repeat_count,
    )


def _format_detector_line(key: str, value: object) -> str:
    comment = f"   # {DETECTOR_COMMENTS[key]}" if key in DETECTOR_COMMENTS else ""
    return f"    {key}: {value}{comment}\n"


def _serialize_read_spec(spec: Read, directory: Path) -> dict[str, Any]:
    keys = {key: _serialize_paths(value, directory) for key, value in spec.model_dump(exclude_defaults=True).items()}
    if len(keys["read"]) == 1:
        keys["read"] = keys["read"][0]
    return keys


def _serialize_paths(value: Any, directory: Path) -> Any:
    """Returns `value` with each path as text, which is relative to `directory` unless that needs `../../`."""
    if isinstance(value, list):
        return [_serialize_paths(item, directory) for item in value]
    if not isinstance(value, Path):
        return value
    relative_path = os.path.relpath(value.absolute(), directory)
    return str(value.absolute()) if relative_path.startswith("../../") else relative_path


def _to_inline_yaml(value: Any) -> str:
    """Returns `value` as YAML on one line, quoted where necessary."""
    yaml = YAML()
    yaml.default_flow_style = True
    yaml.width = sys.maxsize
    stream = io.StringIO()
    yaml.dump(value, stream)
    return stream.getvalue().strip()
