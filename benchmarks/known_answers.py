"""Runs `worth` and `ablate` with real training, on datasets for which the correct results are known.

    python benchmarks/known_answers.py OUT [STUDY ...] [--results DIRECTORY] [-- Snakemake options]

| Study | The synthetic dataset is | The correct result |
|---|---|---|
| further | 19 more real images | The real-image equivalent is about 19 |
| shuffled | Those images, with permuted labels | The real-image equivalent is zero |
| planted | Composites in three subsets, of which `c` has permuted labels | `c` hurts |
| clean | The same subsets with their own labels | No subset hurts |

All use the construction-waste images, the light Faster R-CNN and five seeds. Studies share identical training runs.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import polars as pl
from result_tables import add_results_option, report_table
from ruamel.yaml import YAML

from synthtrial.core.results import EXPERIMENT_TABLES

DATA_DIRECTORY = Path(__file__).resolve().parents[1] / "data" / "construction-waste"
REAL_DATASETS = {
    "real": {"read": [str(DATA_DIRECTORY / name) for name in ("Amanual", "Aauto", "Bauto")]},
    "photos": {"split": "real", "fractions": {"train": 0.75, "further": 0.25}},
    "shuffled": {"permute": "photos.further", "offset": 7},
}
COMPOSITE_DATASETS = {
    "composites": {"read": [str(DATA_DIRECTORY / name) for name in ("Acp", "Bcp")]},
    "clean": {"split": "composites", "fractions": {"a": 0.334, "b": 0.333, "c": 0.333}},
    "wrong": {"permute": "clean.c", "offset": 7},
    "planted": {"merge": ["clean.a", "clean.b", "wrong"]},
}
TEST_DATASETS = {"held_out": {"read": [str(DATA_DIRECTORY / name) for name in ("Atest", "Btest")]}}
RESULT_TABLES = {"worth": "known_worth", "ablate": "known_ablations"}
STUDIES: dict[str, dict[str, Any]] = {
    "further": {"datasets": REAL_DATASETS, "worth": {"synthetic": "photos.further", "real": "photos.train"}},
    "shuffled": {"datasets": REAL_DATASETS, "worth": {"synthetic": "shuffled", "real": "photos.train"}},
    "planted": {"datasets": COMPOSITE_DATASETS, "ablate": {"synthetic": "planted", "by": "split"}},
    "clean": {"datasets": COMPOSITE_DATASETS, "ablate": {"synthetic": "clean", "by": "split"}},
}


def run_study(name: str, output_directory: Path, snakemake_options: list[str], results_directory: Path | None) -> None:
    """Runs the study `name` below `output_directory` with `snakemake_options`.

    Its experiment's table is printed, and written to `results_directory` if that is not None.
    """
    study = STUDIES[name]
    experiment = "worth" if "worth" in study else "ablate"
    content = study | {
        "name": experiment,
        "classes": ["brick", "concrete", "rubber", "wood"],
        "seeds": list(range(5)),
        "datasets": study["datasets"] | TEST_DATASETS,
        "detectors": {"rcnn": {"type": "faster_rcnn", "backbone": "resnet18", "imgsz": 160, "steps": 150}},
        "test": "held_out",
    }
    study_directory = output_directory / experiment
    study_directory.mkdir(parents=True, exist_ok=True)
    YAML().dump(content, study_directory / f"{name}.yaml")
    command = [sys.executable, "-m", "synthtrial", "run", f"{name}.yaml", "--results", "results", *snakemake_options]
    with (output_directory / f"{name}.log").open("w") as log:
        subprocess.run(command, cwd=study_directory, stdout=log, stderr=log, check=True)
    shutil.copyfile(study_directory / "results" / "report.html", output_directory / f"{name}.html")
    table = pl.read_parquet(study_directory / "results" / f"{EXPERIMENT_TABLES[experiment]}.parquet")
    rows = table.select(pl.lit(name).alias("study"), pl.exclude("regime", "baseline")).to_dicts()
    report_table(RESULT_TABLES[experiment], rows, results_directory, key_columns=["study"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the directory for the studies and their results")
    parser.add_argument("studies", nargs="*", default=list(STUDIES))
    add_results_option(parser)
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:separator_index])
    for name in arguments.studies:
        run_study(name, arguments.out.absolute(), sys.argv[separator_index + 1 :], arguments.results)


if __name__ == "__main__":
    main()
