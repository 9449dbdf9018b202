"""Result tables that are written directly, so that a test can set each verdict and confound."""

import json

import polars as pl

from synthtrial.core.results import Results
from synthtrial.core.tables import Tables
from synthtrial.study.repairs import FACTORS
from synthtrial.summary import StudyTables, build_summary

SEEDS = (0, 1, 2)
HALF_WIDTH = 0.04
# Each regime's datasets and mAP50.
REGIMES = {
    "real": (["real"], 0.5),
    "mixed": (["real", "renders"], 0.6),
    "augmented": (["real", "copies"], 0.7),
    "synthetic": (["renders"], 0.2),
}
HEADLINE = {"detector": "net", "eval_set": "test", "class": "all", "metric": "map50"}
CONFOUND_COLUMNS = ("detector", "regime", "baseline", "eval_set", "kind", "message")


def build_estimate(mean, prefix=""):
    return {f"{prefix}mean": mean, f"{prefix}low": mean - HALF_WIDTH, f"{prefix}high": mean + HALF_WIDTH}


def build_score_row(regime, mean):
    columns = {"regime": regime, "n_seeds": len(SEEDS), "n_groups": 30, "sd": 0.01, "seed_low": None, "seed_high": None}
    return HEADLINE | columns | build_estimate(mean)


def build_contrast(regime, verdict, baseline="real", confounds=(), **columns):
    """Returns a row of contrasts.parquet, with the kinds of its `confounds`."""
    difference = REGIMES[regime][1] - REGIMES[baseline][1]
    row = build_score_row(regime, difference) | build_estimate(difference, "judged_")
    row |= {"baseline": baseline, "verdict": verdict, "withheld": None, "rare_classes": None, "p_holm": 0.5}
    return row | {"confounds": confounds} | columns


def build_worth_row(size, verdict, gain=0.0, **columns):
    """Returns a row of worth.parquet for `size` real images."""
    row = {"detector": "net", "real_images": size, "verdict": verdict, "withheld": None}
    row |= {"gain": gain, "gain_low": gain - HALF_WIDTH, "gain_high": gain + HALF_WIDTH}
    row |= {"regime": f"worth.{size}.mixed", "baseline": f"worth.{size}.real"}
    return row | dict.fromkeys(["worth", "worth_low", "worth_high"]) | columns


def build_cause_rows(differing_factors, verdicts):
    """Returns causes.parquet, in which the factors in `verdicts`, a verdict and a gain by factor, were tested."""
    rows = []
    for factor in (*FACTORS, "all", "unexplained"):
        verdict, gain = verdicts.get(factor, (None, 0.0))
        row = {"detector": "net", "factor": factor, "verdict": verdict, "withheld": None}
        row |= {"finding": "It differs." if factor in differing_factors else None, "regime": factor, "baseline": "none"}
        rows.append(row | build_estimate(gain) | build_estimate(0.3, "alone_") | build_estimate(0.0, "control_"))
    return rows


def write_tables(directory, contrasts=(), regimes=tuple(REGIMES), invalid_datasets=(), **experiment_rows):
    """Writes the tables of a study, and returns its `Results`. `experiment_rows` has further tables by name."""
    datasets = ("real", "renders", "copies", "test")
    study = {
        "name": "trial",
        "margin": 0.02,
        "effect": 0.05,
        "test": ["test"],
        "unfinished": [],
        "detectors": {"net": {}},
        "datasets": {name: {"read": [name]} for name in datasets},
        "regimes": {name: [{"train": REGIMES[name][0]}] for name in regimes},
        "contrasts": [[row["regime"], row["baseline"]] for row in contrasts],
        "questions": {name: {"synthetic": "renders"} for name in ("worth", "diagnose", "ablate")},
    }
    scores = {name: REGIMES[name][1] for name in regimes}
    for row in experiment_rows.get("worth", []):
        scores |= {row["baseline"]: 0.5, row["regime"]: 0.5 + row["gain"]}
    metrics = []
    for regime, score in scores.items():
        metrics += [HEADLINE | {"regime": regime, "seed": seed, "value": score} for seed in SEEDS]
    confounds = []
    for row in contrasts:
        confounds += [("net", row["regime"], row["baseline"], "test", kind, f"{kind}.") for kind in row["confounds"]]
    contrast_rows = [row | {"confounds": None} for row in contrasts]
    empty_contrasts = pl.DataFrame(schema=dict.fromkeys(HEADLINE, pl.String))
    label_statuses = ["collapsed" if name in invalid_datasets else "passed" for name in datasets]
    tables = {
        "study": pl.DataFrame({"key": list(study), "json": [json.dumps(value) for value in study.values()]}),
        "runs": pl.DataFrame({"detector": "net", "regime": list(scores), "records": None}),
        "metrics": pl.DataFrame(metrics),
        "support": pl.DataFrame({"role": "test", "name": "test", "class": "all", "images": 40}),
        "intervals": pl.DataFrame([build_score_row(regime, score) for regime, score in scores.items()]),
        "contrasts": pl.DataFrame(contrast_rows) if contrasts else empty_contrasts,
        "confounds": pl.DataFrame(confounds, schema=dict.fromkeys(CONFOUND_COLUMNS, pl.String), orient="row"),
        "audit/roles": pl.DataFrame({"dataset": datasets, "labels": label_statuses}),
    }
    results = Results(directory)
    Tables.from_results(results).write_tables(
        tables | {name: pl.DataFrame(rows) for name, rows in experiment_rows.items()}
    )
    return results


def summarize_tables(directory, contrasts=(), **options):
    """Returns the summary of the tables that `write_tables` writes."""
    results = write_tables(directory, contrasts, **options)
    return build_summary(StudyTables(results, Tables.from_results(results)))
