"""The methods section of a paper, generated from the records of the runs."""

import json
from collections.abc import Iterator

import polars as pl

from synthtrial.core.errors import format_quantity, join_with_and
from synthtrial.detectors import DETECTOR_TYPES
from synthtrial.detectors.kind import Kind
from synthtrial.evaluation.detections import CONFIDENCE_FLOOR
from synthtrial.evaluation.limits import DEFAULT_MAX_DETECTIONS
from synthtrial.report.blocks import Block, Text
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import CI_NAME
from synthtrial.report.sections.design import describe_dataset, describe_regime, get_support_totals
from synthtrial.statistics.bootstrap import DEFAULT_RESAMPLE_COUNT, MIN_UNIT_COUNT
from synthtrial.statistics.intervals import ALPHA
from synthtrial.study.model import TRAINING_EVAL_SET
from synthtrial.study.repairs import FACTORS
from synthtrial.summary.tables import Row


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields paragraphs on the design, the experiments, each detector and the evaluation of the study in `data`."""
    paragraphs = [
        [_describe_design(data), _describe_folds(data), _describe_audit(data)],
        [_describe_worth(data), _describe_ablation(data), _describe_diagnosis(data)],
    ]
    for detector in data.get_table("runs")["detector"].unique(maintain_order=True):
        paragraphs.append([_describe_detector(data, detector)])
    paragraphs.append([_describe_evaluation(data)])
    for passages in paragraphs:
        if any(passages):
            yield Text(" ".join(filter(None, passages)))


def _describe_size(totals: Row) -> str:
    boxes = format_quantity(totals["boxes"], "bounding box", "bounding boxes")
    return f"{format_quantity(totals['images'], 'image')}, {boxes}"


def _describe_design(data: ReportData) -> str:
    totals = get_support_totals(data)
    test_sets = [f"{name} ({_describe_size(totals['test', name])})" for name in data.test_sets]
    if not data.study["regimes"]:
        return f"We used {format_quantity(len(data.study['seeds']), 'seed')}, and tested on {test_sets[0]}."
    regimes = []
    for number, (name, stages) in enumerate(data.study["regimes"].items(), 1):
        text = f"({number}) {name}"
        if stages:
            text += f", trained on {describe_regime(data, name)}: {_describe_size(totals['regime', name])}"
        regimes.append(text)
    return (
        f"We compared {format_quantity(len(regimes), 'regime')}. {'. '.join(regimes)}. We used "
        f"{_describe_seeds(data)}, and tested on {join_with_and(test_sets)}."
    )


def _describe_seeds(data: ReportData) -> str:
    runs = data.select_regime_rows("runs")
    seeds_by_regime = runs.group_by("regime", maintain_order=True).agg(pl.col("seed").unique(maintain_order=True))
    phrases = []
    for seeds, regimes in seeds_by_regime.group_by("seed", maintain_order=True).agg("regime").iter_rows():
        noun = "seed" if len(seeds) == 1 else "seeds"
        scope = "all regimes" if len(regimes) == len(data.study["regimes"]) else join_with_and(regimes)
        phrases.append(f"{noun} {join_with_and(seeds)} for {scope}")
    return ", and ".join(phrases)


def _describe_folds(data: ReportData) -> str:
    fold_count = data.study["folds"]
    if not fold_count:
        return ""
    method = f"{fold_count} repeated random splits" if data.study["repeats"] else f"{fold_count}-fold cross-validation"
    return (
        f"We used {method} of the real images, by independent group, and every dataset derived from a split was "
        "derived again in each fold. A seed's score is the mean over folds. Bootstrap resamples drew on the test "
        "images of all folds at once. The variance between folds was added, with Nadeau and Bengio's correction, to "
        "account for the choice of training images."
    )


def _describe_audit(data: ReportData) -> str:
    if not data.has_rows("audit/roles") or data.select_rows("audit/roles", {"role": "train"}).is_empty():
        return ""
    leaks = data.get_table("audit/leaks")
    accepted_leaks = leaks.filter("allowed")
    test_overlaps = leaks.filter(~pl.col("allowed"))
    outcome = "no data leakage was found"
    if accepted_leaks.height:
        kinds = join_with_and(accepted_leaks["kind"].unique().sort().to_list())
        outcome = f"data leakage in {format_quantity(accepted_leaks.height, 'pair')} ({kinds}) was accepted"
    text = f"Training images were compared with evaluation images by hash, group, lineage and content, and {outcome}."
    if test_overlaps.height:
        text += f" The test sets overlap each other in {format_quantity(test_overlaps.height, 'pair')} of images."
    return text


def _describe_worth(data: ReportData) -> str:
    spec = data.study["questions"].get("worth")
    if not spec or not data.has_rows("worth"):
        return ""
    sizes = join_with_and(data.get_table("worth")["real_images"].unique(maintain_order=True).to_list())
    return (
        f"To estimate the real-image equivalent of {describe_dataset(data, spec['synthetic'])}, we trained on nested "
        f"samples of {sizes} images of {spec['real']}, drawn by independent group for each seed, alone and as "
        f"{spec['real_share']:.0%} of a mix with it, at equal steps. The equivalent number of real images was read off "
        "the isotonic learning curve of the real images alone, interpolated linearly in the logarithm of their number, "
        "with Fieller's confidence interval."
    )


def _describe_ablation(data: ReportData) -> str:
    spec = data.study["questions"].get("ablate")
    if not spec:
        return ""
    mix = f", mixed with {spec['real_share']:.0%} of {spec['real']}" if spec["real"] else ""
    return (
        f"For each value of {join_with_and(spec['by'])} we trained on {describe_dataset(data, spec['synthetic'])} "
        f"without those images, and without as many drawn at random for each seed{mix}, at equal steps."
    )


def _describe_diagnosis(data: ReportData) -> str:
    spec = data.study["questions"].get("diagnose")
    if not spec or not data.has_rows("causes"):
        return ""
    tested_rows = data.get_table("causes").filter(pl.col("factor").is_in(FACTORS)).drop_nulls("verdict")
    tested_factors = tested_rows["factor"].unique(maintain_order=True).to_list()
    text = (
        f"We compared {describe_dataset(data, spec['synthetic'])} with {spec['real']} in {join_with_and(FACTORS)}, and "
        "trained on each of the two at equal steps."
    )
    if tested_factors:
        text += (
            f" Repairs of {join_with_and(tested_factors)} were fitted to {spec['real']} alone. A factor's gain is the "
            "mean of its repair's gain alone and with the other repairs applied."
        )
    if "background" in tested_factors:
        text += " Real backgrounds also had to outperform a control with other real pixels, shuffled."
    return text


def _describe_detector(data: ReportData, name: str) -> str:
    runs = data.select_rows("runs", {"detector": name})
    records = [json.loads(text) for text in runs["records"].drop_nulls()]
    # Releases before 0.3 used the default limits for every run, which 0 stands for.
    max_objects = data.study.get("max_objects", {}).get(name, [0])
    spec = data.study["detectors"][name] | {"resolved_max_objects": max_objects}
    # Results must open even if the plug-in of their detector type is not installed.
    return DETECTOR_TYPES.get(spec["type"], Kind).describe_methods(name, spec, records)


def _describe_evaluator_limit(data: ReportData) -> str:
    """Returns the evaluator's limit per image, for each test set if they differ."""
    limits = data.study.get("max_detections") or {name: [DEFAULT_MAX_DETECTIONS] for name in data.test_sets}
    phrases = {}
    for name, values in limits.items():
        phrases[name] = " or ".join(f"{limit:,}" for limit in values)
    if len(set(phrases.values())) == 1:
        return phrases[data.primary_test_set]
    return join_with_and([f"{phrase} on {name}" for name, phrase in phrases.items()])


def _describe_evaluation(data: ReportData) -> str:
    text = (
        f"Of the detections that a detector kept, those with confidence of at least {CONFIDENCE_FLOOR} were scored by "
        f"COCO's 101-point average precision. The evaluator's limit per image was {_describe_evaluator_limit(data)}. "
        "We report means and sample standard deviations over seeds."
    )
    if data.is_from_first_release:  # The sentences below would not describe what that release did.
        return text
    if data.get_table("intervals").filter(pl.col("eval_set") != TRAINING_EVAL_SET)["low"].count():
        text += (
            f" The {CI_NAME}s combine a Student t interval over seeds with the variance under "
            f"{DEFAULT_RESAMPLE_COUNT:,} cluster bootstrap resamples of the test images, drawn by independent group "
            "(declared groups, duplicates, near-duplicates and frames of one video) and shared by all runs."
        )
    has_experiments = bool(data.study["questions"])
    if data.get_table("contrasts")["p"].count() or has_experiments:
        other_families = ", and separately over those of each experiment" if has_experiments else ""
        text += (
            " Differences were paired by seed, and p-values were adjusted by Holm's method over a detector's "
            f"contrasts on a test set{other_families}. A difference was claimed only at an adjusted p under {ALPHA:g}, "
            f"on the classes that occur in at least {MIN_UNIT_COUNT} independent groups of the test set. A confidence "
            f"interval within ±{data.study['margin']:g} counted as no effect."
        )
    return text
