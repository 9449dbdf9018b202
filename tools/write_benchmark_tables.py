"""Renders the CSV files in benchmarks/results as the Markdown tables of the manual.

A page marks the position of a table with the lines `<!-- benchmarks/results/NAME.csv -->` and `<!-- end of table -->`.
"""

import re
from pathlib import Path
from string import Formatter
from typing import Any

import polars as pl

ROOT = Path(__file__).resolve().parents[1]
RESULTS_DIRECTORY = ROOT / "benchmarks/results"
TABLE_PATTERN = re.compile(r"(<!-- benchmarks/results/(?P<name>\w+)\.csv -->\n).*?(<!-- end of table -->)", re.DOTALL)

# Each table maps its column titles to format strings, whose fields are columns of its CSV file.
TABLE_LAYOUTS: dict[str, dict[str, str]] = {
    "interval_coverage": {
        "Setting": "{setting}",
        "Seeds": "{seed_count}",
        "Test images": "{image_count}",
        "True difference": "{true_difference:.3f}",
        "Coverage": "{coverage:.1%}",
        "Width": "{width:.3f}",
        "Power": "{power:.0%}",
        "Seed-only coverage": "{seed_coverage:.1%}",
        "Seed-only width": "{seed_width:.3f}",
    },
    "false_verdicts": {
        "Setting": "{setting}",
        "Test images": "{image_count}",
        "Independent groups found": "{group_count:g}",
        "Any interval excludes zero": "{zero_exclusion_rate:percent}",
        "Any false `helps` or `hurts`": "{verdict_rate:percent}",
    },
    "fold_coverage": {
        "Setting": "{setting}",
        "Real images": "{image_count}",
        "Seeds": "{seed_count}",
        "Coverage": "{coverage:.1%}",
        "Width": "{width:.3f}",
        "Power": "{shifted_power:.0%}",
        "Nadeau-Bengio coverage": "{nadeau_coverage:.1%}",
        "Nadeau-Bengio power": "{nadeau_power:.0%}",
    },
    "worth_coverage": {
        "Setting": "{setting}",
        "Seeds": "{seed_count}",
        "Real images": "{real_images}",
        "True equivalent": "{true_worth:.0f}",
        "Median estimate": "{worth:.0f}",
        "Coverage": "{coverage:.0%}",
        "Both bounds finite": "{finite_rate:.0%}",
    },
    "power_analysis": {
        "Setting": "{setting}",
        "Seeds": "{seed_count} to {larger_seed_count}",
        "Test set size": "{size_factor}×",
        "Predicted width": "{predicted_width:.3f}",
        "Actual width": "{actual_width:.3f}",
        "Within 25%": "{accurate_rate:.0%}",
    },
    "known_worth": {
        "Study": "`{study}`",
        "Real images": "{real_images}",
        "Gain in mAP50 [95% CI]": "{gain:+.3f} [{gain_low:+.3f}, {gain_high:+.3f}]",
        "Real-image equivalent [95% CI]": "{worth:.0f} [{worth_low:.0f}, {worth_high:.0f}]",
    },
    "known_ablations": {
        "Study": "`{study}`",
        "Subset": "`{value}`",
        "Effect on mAP50 [95% CI]": "{mean:+.3f} [{low:+.3f}, {high:+.3f}]",
        "Verdict": "`{verdict}`",
    },
    "diagnoses": {
        "Dataset": "{dataset}",
        "Injected fault": "{corruption}",
        "True factor": "`{injected_factor}`",
        "mAP50 lost": "{cost:.2f}",
        "Factors named, in order": "{named_factors:names}",
        "Largest measured difference": "`{farthest_factor}`",
        "mAP50 recovered": "{recovered:.2f}",
    },
    "leak_recall": {
        "Injected leak": "{leak}",
        "Varied scenes": "{varied_recall:percent}",
        "Fixed cameras": "{fixed_camera_recall:percent}",
        "All": "{recall:percent}",
        "All, by pHash": "{phash_recall:percent}",
    },
    "leak_false_positives": {
        "Method": "{method}",
        "Clean images": "{images}",
        "False positives": "{flagged_count} of {image_count}",
    },
    "public_dataset_leaks": {
        "Dataset": "`{dataset}`",
        "Images with a match": "{flagged_count}",
        "Out of": "{image_count}",
        "Note": "{note}",
    },
    "lost_detections": {
        "Input": "{input}",
        "Confidence 0.001": "{low_threshold}",
        "Recall 0.95, confidence 0.25": "{strong}",
        "Recall 0.4, confidence 0.25": "{weak}",
    },
    "reading_times": {
        "`python benchmarks/read_large.py`": "`{option}`",
        "Images": "{image_count:,.0f}",
        "Listing the input files": "{list_seconds:.3g}",
        "Reading": "{read_seconds:.3g}",
        "Checks": "{check_seconds:.3g}",
        "Peak memory, MB": "{peak_megabytes:,.0f}",
    },
    "cpu_studies": {
        "`--detector`": "{detector}",
        "`--data`": "{data}",
        "`--imgsz`": "{imgsz}",
        "`--mosaic`": "{mosaic:yes_no}",
        "`--images`": "{images}",
        "`--runs`": "{run_count}",
        "`--precisions`": "{precision}",
        "Steps per run": "{step_count:.0f}",
        "Stock, s": "{stock_seconds:.0f}",
        "synthtrial, s": "{seconds:.0f}",
        "Speedup": "{speedup:.2f}",
        "Time in training steps": "{training_fraction:.0%}",
    },
    "study_times": {
        "`synthtrial run`, through to the report": "{workload}",
        "Seconds": "{seconds:.0f}",
        "Peak memory, GB": "{peak_gigabytes:.2f}",
    },
    "command_times": {
        "Study": "{study}",
        "`--help`": "{help_seconds:short}",
        "`status`": "{status_seconds:short}",
        "`run` or `snakemake` with nothing to do": "{no_op_seconds:short}",
        "`run -n`": "{dry_run_seconds:short}",
        "`report`": "{report_seconds:short}",
        "`export`": "{export_seconds:short}",
    },
    "audit_times": {
        "Images": "{image_count:,.0f}",
        "First audit, s": "{first_seconds:.0f}",
        "Peak memory, GB": "{first_peak_gigabytes:.2f}",
        "Repeated, s": "{repeat_seconds:.0f}",
        "With 1% more images, s": "{extended_seconds:.0f}",
        "Peak memory of these two, GB": "{later_peak_gigabytes:.2f}",
    },
    "mosaic_times": {
        "Data loader": "{loader}",
        "In memory, ms": "{memory_milliseconds:short}",
        "1080p PNG on disk, ms": "{png_milliseconds:short}",
        "12 MP JPEG on disk, ms": "{jpeg_milliseconds:short}",
    },
    "gpu_study": {
        "Method": "{method}",
        "Seconds": "{seconds:.0f}",
        "Speedup": "{speedup:.3g}",
        "GPU utilization": "{gpu_utilization:.0%}",
        "Mean mAP50": "{map50:.3f}",
        "Paired difference from stock [95% CI]": "{difference:+.3f} [{difference_low:+.3f}, {difference_high:+.3f}]",
        "Time in training steps": "{training_fraction:.0%}",
        "Images per second, per run": "{images_per_second:.0f}",
    },
    "gpu_sharing": {
        "Detector": "{detector}",
        "One run, images per second": "{single_images_per_second:.0f}",
        "One run, GPU utilization": "{single_gpu_utilization:.0%}",
        "Four runs, images per second": "{shared_images_per_second:.0f}",
        "Four runs, GPU utilization": "{shared_gpu_utilization:.0%}",
        "GPU memory that PyTorch reserves per run, GB": "{reserved_gigabytes:.1f}",
    },
}


class CellFormatter(Formatter):
    """Adds the format specifications `short` and `percent` (at most one decimal), `names` (a list) and `yes_no`."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "short":
            return f"{round(value, 1):g}"
        if format_spec == "percent":
            return f"{round(100 * value, 1):g}%"
        if format_spec == "names":
            return ", ".join(f"`{name}`" for name in value.split())
        if format_spec == "yes_no":
            return "yes" if value else "no"
        if format_spec:
            return format(float(value), format_spec).replace("-", "−").replace("inf", "∞")
        return str(value)

    def format_cell(self, template: str, row: dict[str, Any]) -> str:
        """Returns `template` filled from `row`, or an empty string if one of its fields is null."""
        if any(row[field] is None for _, field, _, _ in self.parse(template) if field):
            return ""
        return self.format(template, **row)


def render_table(name: str) -> str:
    """Returns the Markdown table of the stored results `name`."""
    layout = TABLE_LAYOUTS[name]
    formatter = CellFormatter()
    lines = [f"| {' | '.join(layout)} |", "|---" * len(layout) + "|"]
    for row in pl.read_csv(RESULTS_DIRECTORY / f"{name}.csv").iter_rows(named=True):
        cells = [formatter.format_cell(template, row) for template in layout.values()]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def render_pages() -> dict[Path, str]:
    """Returns the up-to-date text of each page of the manual that has a generated table, by its path."""
    pages = {}
    for path in sorted(ROOT.glob("docs/*.md")):
        text, table_count = TABLE_PATTERN.subn(
            lambda match: f"{match[1]}\n{render_table(match['name'])}\n\n{match[3]}", path.read_text(encoding="utf-8")
        )
        if table_count:
            pages[path] = text
    return pages


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text, encoding="utf-8")
