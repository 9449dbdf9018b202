"""The manual's generated pages, the notebook API, and the example results."""

import json
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from builders import ROOT, read_result, run_command
from write_reference import render_generated_files

from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.notebook import compare, open_results


def test_generated_files_are_up_to_date(monkeypatch):
    monkeypatch.setenv("COLUMNS", "110")
    for path, text in render_generated_files().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make reference`."


def test_every_study_key_has_a_description():
    schema = json.loads((ROOT / "config/study.schema.json").read_text())
    models = schema["$defs"] | {"Study": schema}
    undescribed_keys = [
        f"{name}.{key}"
        for name, model in models.items()
        for key, field in model["properties"].items()
        if not field.get("description")
    ]
    assert undescribed_keys == []


def test_the_site_builds_and_no_link_is_broken(tmp_path):
    run_command(sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT)
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "config/README.md", ROOT / "results/README.md"):
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page} links to {target}"


def test_the_example_is_small_holds_no_image_or_path_and_is_rendered(tmp_path):
    ignored = shutil.ignore_patterns("figures", "tables", "*.html")
    directory = shutil.copytree(ROOT / "results/example", tmp_path / "example", ignore=ignored)
    assert sum(path.stat().st_size for path in directory.rglob("*.parquet")) < 2_000_000
    study = open_results(directory)
    for table in study.values():
        cells = table.astype(object).to_numpy().ravel()
        assert not any(isinstance(cell, bytes) or re.search(r"(^|[ \"'(])/\w+/", str(cell)) for cell in cells)
    assert {"summary", "contrasts", "worth"} <= study.figures.keys()
    assert study.summary["verdict"] == "inconclusive"
    assert study.summary["recipe"] == "photos"
    assert "1.8 times too large" in (directory / "tables/summary.txt").read_text()


def test_pandas_opens_every_table_with_sensible_types(scored_study):
    paths = [*(scored_study[0] / "results/trial").rglob("*.parquet")]
    assert len(paths) > 50
    for path in paths:
        table = pd.read_parquet(path)
        object_columns = {
            name for name, dtype in table.dtypes.items() if dtype == np.dtype(object) and table[name].notna().any()
        }
        assert {name for name in object_columns if not name.endswith("jpeg")} <= {"parents", "tied_by", "polygon"}, path
    metrics = open_results(scored_study[0] / "results/trial")["metrics"]
    assert (metrics["seed"].dtype, metrics["value"].dtype) == (np.int64, np.float64)


def test_compare_gives_the_studys_own_interval(scored_study):
    directory = scored_study[0]
    result_paths = [[directory / f"preds/{regime}/{seed}.json" for seed in range(4)] for regime in ("better", "base")]
    actual = (
        compare(directory / "test", *result_paths, complete=True).set_index(["class", "metric"]).loc["all", "map50"]
    )
    expected = read_result(directory, "contrasts").filter(IS_PRIMARY_METRIC, regime="better").row(0, named=True)
    assert [actual[key] for key in ("difference", "low", "high")] == pytest.approx(
        [expected[key] for key in ("mean", "low", "high")]
    )
    assert actual["verdict"] == "helps"
    assert actual["score"] - actual["baseline"] == pytest.approx(actual["difference"])
    single_seed = compare(directory / "test", result_paths[0][0], result_paths[1][0], complete=True).iloc[0]
    assert 0 < single_seed["low"] < single_seed["difference"] < single_seed["high"]
    assert single_seed["withheld"] == "one_seed"
