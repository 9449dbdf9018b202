"""The first screen: five questions, answered from the study's summary."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from synthtrial.core.errors import format_list, format_quantity, join_with_and
from synthtrial.report.blocks import Answer, Block, Overview, Plot, Tone
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import CI_NAME, describe_estimate, format_number, quote_names
from synthtrial.report.plots import FOREGROUND_COLOR, wrap_label
from synthtrial.report.sections import ablations, causes, power, worth
from synthtrial.statistics.bootstrap import MIN_UNIT_COUNT
from synthtrial.statistics.intervals import CONFIDENCE_LEVEL
from synthtrial.study.repairs import REPAIRED
from synthtrial.summary.model import Action, ContrastSummary, Observation, Outcome, Score, Summary

MAX_CONTRAST_SENTENCES = 4
MAX_OBSERVATIONS = 2
MAX_BAR_COUNT = 12
EXPERIMENT_COLOR = "#6699CC"
NOT_TESTED = "Not tested."
OUTCOME_HEADLINES: dict[Outcome, tuple[str, Tone]] = {
    "helps": ("Yes.", "positive"),
    "hurts": ("No, it lowers mAP50.", "negative"),
    "scores_lower": ("No, it scores lower.", "negative"),
    "no_effect": ("No.", "neutral"),
    "inconclusive": ("Inconclusive.", "caution"),
    "helps_in_some": ("In some cases.", "caution"),
    "helps_in_none": ("No gain detected.", "caution"),
    "not_tested": (NOT_TESTED, "neutral"),
}
VERDICT_PHRASES = {
    "helps": "a significant gain",
    "hurts": "a significant loss",
    "no_effect": "equivalent within the margin",
    "inconclusive": "inconclusive",
}
WITHHELD_EXPLANATIONS = {
    "one_seed": "One seed cannot estimate the variance between training runs.",
    "few_units": f"The test set has fewer than {MIN_UNIT_COUNT} independent groups.",
    "rare_class": "The difference depends on a class that few test images contain.",
    "no_variance": "The difference never varied, so its variance cannot be estimated.",
    "floor": "Both models have an mAP50 near zero.",
    "holm": "The difference is not significant after Holm correction for multiple comparisons.",
}
ACTION_TEMPLATES: dict[Action, str] = {
    "fix_labels": "Correct the labels before you trust a comparison.",
    "set_mix": "Set each dataset's sampling weight with `mix`, and run the study again.",
    "improve_training": "Train for longer, on larger images or from pretrained weights, so that the detector learns.",
    "adopt_regime": "Train as in “{regime}”.",
    "add_seeds": "Run at least three seeds.",
    "add_test_images": "Add test images of other scenes.",
    "keep_baseline": "So far there is no reason to change from “{regime}”.",
}
# The confounds that change how a result is read, the most serious first.
CAVEAT_KINDS = ("exposure", "invalid_labels", "steps", "poor_fit", "floor")


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the first screen of the study in `data`."""
    yield Overview(build_answers(data.summary), _plot_scores(data))


def build_answers(summary: Summary) -> list[Answer]:
    """Returns the answers that `summary` gives. If the study has no contrast, its experiments come first."""
    effect_answer = _build_effect_answer(summary)
    certainty_answer = _build_certainty_answer(summary)
    worth_answer = _build_worth_answer(summary)
    cause_answer = _build_cause_answer(summary)
    next_answer = _build_next_answer(summary)
    if summary.outcome == "not_tested":
        answers = [cause_answer, next_answer, certainty_answer, worth_answer, effect_answer]
    else:
        answers = [effect_answer, certainty_answer, worth_answer, cause_answer, next_answer]
    return [answer for answer in answers if answer.text]


def describe_unfinished_runs(summary: Summary) -> str:
    """Returns the warning that `summary` lacks some of the study's runs."""
    runs = summary.unfinished_runs
    return (
        f"{format_quantity(len(runs), 'run')} did not finish ({format_list(runs)}). These are not the study's results."
    )


def _build_effect_answer(summary: Summary) -> Answer:
    question = "Does it help?"
    headline, tone = OUTCOME_HEADLINES[summary.outcome]
    if summary.outcome == "not_tested":
        return Answer(question, headline, "The study compares no two training sets. Name a `baseline` for that.")
    if not summary.main_contrasts:
        return Answer(question, headline, worth.describe_verdict_sizes(summary), tone)
    contrasts = summary.primary_set_contrasts
    main_contrasts = [contrast for contrast in contrasts if contrast.key in summary.main_contrasts]
    do_verdicts_differ = len({contrast.verdict for contrast in main_contrasts}) > 1
    shown = sorted(main_contrasts, key=lambda contrast: contrast.verdict == "inconclusive")[:MAX_CONTRAST_SENTENCES]
    sentences = [_describe_contrast(summary, contrast, do_verdicts_differ) for contrast in shown]
    if summary.outcome == "inconclusive" and all(contrast.is_nonsignificant for contrast in main_contrasts):
        headline = "No gain detected."
        upper_limit = max(contrast.gain.high or 0 for contrast in main_contrasts)
        if 0 < upper_limit < 1 and not main_contrasts[0].rare_classes:
            sentences.append(f"A gain above {format_number(upper_limit)} is unlikely.")
    if len(shown) == 1:
        others = [contrast for contrast in contrasts if contrast not in shown and not contrast.is_confounded][:1]
        sentences += [_describe_contrast(summary, contrast, with_verdict=True) for contrast in others]
        shown += others
    if len(contrasts) > len(shown):
        sentences.append(f"The evidence has {format_quantity(len(contrasts) - len(shown), 'more contrast')}.")
    return Answer(question, headline, " ".join(sentences), tone)


def _describe_subject(summary: Summary, contrast: ContrastSummary) -> str:
    if not contrast.added_datasets:
        subject = f"training on “{contrast.regime}” instead of “{contrast.baseline}”"
    elif contrast.is_only_such_addition:
        subject = f"adding {quote_names(contrast.added_datasets)}"
    else:
        subject = f"adding {quote_names(contrast.added_datasets)} (as in “{contrast.regime}”)"
    if len({score.detector for score in summary.scores}) > 1:
        subject += f", with “{contrast.detector}”,"
    return subject


def _describe_contrast(summary: Summary, contrast: ContrastSummary, with_verdict: bool) -> str:
    subject = _describe_subject(summary, contrast)
    scores = f"from {format_number(contrast.baseline_score)} to {format_number(contrast.regime_score)}"
    if contrast.rare_classes and contrast.gain.low is not None:
        text = f"{subject} changes mAP50 {scores}, and without rare classes by {describe_estimate(contrast.gain)}"
    else:
        text = f"{subject} changes mAP50 by {describe_estimate(contrast.gain)}, {scores}"
    if contrast.get_confounds("invalid_labels"):
        text += ", but invalid labels are involved"
    elif contrast.get_confounds("exposure"):
        text += ", but one of the two under-samples the images that they share"
    elif with_verdict:
        text += f": {VERDICT_PHRASES[contrast.verdict]}"
    return f"{text[0].upper()}{text[1:]}."


def _build_certainty_answer(summary: Summary) -> Answer:
    headline = ""
    sentences: list[str] = []
    contrast = summary.find_contrast(summary.primary_contrast)
    if contrast:
        headline = "Not conclusive." if summary.verdict == "inconclusive" else f"{CONFIDENCE_LEVEL} confidence."
        sentences += _describe_certainty(summary, contrast)
    sentences += _describe_limitations(summary)
    return Answer("How sure is that?", headline, " ".join(sentences))


def _describe_certainty(summary: Summary, contrast: ContrastSummary) -> Iterator[str]:
    image_count = summary.test_set.image_count
    sample = f"{format_quantity(contrast.seed_count, 'seed')} and {format_quantity(image_count, 'test image')}"
    if contrast.group_count < image_count:
        sample += f" in {format_quantity(contrast.group_count, 'independent group')}"
    if summary.test_set.fold_count and not summary.test_set.has_repeated_splits:
        sample += f", with {summary.test_set.fold_count}-fold cross-validation"
    subject = _describe_subject(summary, contrast) if len(summary.main_contrasts) > 1 else ""
    result = f"The result of {subject}" if subject else "The result"
    yield f"{result} rests on {sample}."
    if contrast.gain.low is not None:
        limits = f"{format_number(contrast.gain.low, signed=True)} to {format_number(contrast.gain.high, signed=True)}"
        scope = " without rare classes" if contrast.rare_classes else ""
        yield f"Its {CI_NAME}{scope}, {limits}, is over seeds and test images."
    if contrast.withheld:
        yield WITHHELD_EXPLANATIONS[contrast.withheld]
    yield from (confound.message for confound in contrast.get_confounds(*CAVEAT_KINDS)[:1])


def _describe_limitations(summary: Summary) -> Iterator[str]:
    limitations = summary.limitations
    if summary.unfinished_runs:
        yield describe_unfinished_runs(summary)
    if limitations.is_test_set_simulated:
        yield f"The test set “{summary.test_set.name}” is simulated. These results say nothing about real images."
    if limitations.allowed_leak_count:
        yield (
            f"The study allows data leakage into {quote_names(limitations.leaked_eval_sets)} "
            f"({format_quantity(limitations.allowed_leak_count, 'image pair')}), so the scores may be optimistically "
            "biased."
        )
    for confound in limitations.confounds:
        yield f"Detector “{confound.detector}”: {confound.message}" if confound.detector else confound.message


def _build_worth_answer(summary: Summary) -> Answer:
    question = "What is its real-image equivalent?"
    if not summary.worth:
        return Answer(question, NOT_TESTED, "Enable `worth` in the study file.")
    sentences: list[str] = []
    for result in summary.worth:
        sentences += worth.describe_briefly(result, with_detector=len(summary.detectors) > 1)
    return Answer(question, "", " ".join(sentences))


def _build_cause_answer(summary: Summary) -> Answer:
    question = "What causes the sim-to-real domain gap?"
    sentences: list[str] = []
    for diagnosis in summary.diagnoses:
        sentences += causes.describe_briefly(diagnosis, with_detector=len(summary.detectors) > 1)
    sentences += [statement.text for statement in ablations.build_statements(summary)]
    if summary.diagnoses:
        return Answer(question, "", " ".join(sentences))
    if summary.observations:
        observations = [_describe_observation(observation) for observation in summary.observations[:MAX_OBSERVATIONS]]
        sentences.append(f"From the audit: {' '.join(observations)}")
    sentences.append("Enable `diagnose` to find the cause.")
    return Answer(question, "" if summary.ablations else NOT_TESTED, " ".join(sentences))


def _describe_observation(observation: Observation) -> str:
    return f"Dataset '{observation.dataset}' {observation.message}" if observation.dataset else observation.message


def _build_next_answer(summary: Summary) -> Answer:
    recommendation = summary.recommendation
    steps = []
    if summary.unfinished_runs:
        steps.append("Run the study to completion.")
    if recommendation.repairs:
        steps.append(
            f"Change the {join_with_and(recommendation.repairs)} in your generator, or export the repaired set with "
            f"`synthtrial export RESULTS {REPAIRED}`. Confirm the gain on other real images."
        )
    if recommendation.action:
        steps.append(ACTION_TEMPLATES[recommendation.action].format(regime=recommendation.regime))
    if recommendation.power_analysis:
        steps.append(power.describe_required_samples(recommendation.power_analysis))
    return Answer("What next?", "", " ".join(steps))


def _collect_bars(summary: Summary) -> list[tuple[str, Score]]:
    """Returns the label and the score of each regime, or else of the runs that show the domain gap and its repair."""
    bars = [(score.regime, score) for score in summary.scores if score.eval_set == summary.test_set.name]
    if not bars:
        for diagnosis in summary.diagnoses:
            scores = {
                "synthetic": diagnosis.synthetic_score,
                "with all repairs": diagnosis.repaired_score,
                "real": diagnosis.real_score,
            }
            bars += [(label, score) for label, score in scores.items() if score]
    if len({score.detector for _, score in bars}) > 1:
        return [(f"{score.detector}: {label}", score) for label, score in bars]
    return bars


def _plot_scores(data: ReportData) -> Plot | None:
    all_bars = _collect_bars(data.summary)
    if not all_bars:
        return None
    bars = all_bars[:MAX_BAR_COUNT]
    labels = [wrap_label(label, 18) for label, _ in bars]
    height = 0.75 + sum(0.24 + 0.13 * (label.count("\n") + 1) for label in labels)
    figure = Figure(figsize=(4, height), layout="constrained")
    panel = figure.subplots()
    for index, (_, score) in enumerate(bars):
        color = data.get_color(score.regime) if score.regime in data.study["regimes"] else EXPERIMENT_COLOR
        panel.barh(index, score.mean, 0.66, color=color, alpha=0.75)
        panel.plot(score.seed_values, [index] * len(score.seed_values), ".", color=FOREGROUND_COLOR, markersize=3.5)
        label_position = (max(score.seed_values), index)
        panel.annotate(format_number(score.mean), label_position, (5, 0), textcoords="offset points", va="center")
    panel.set_yticks(range(len(bars)), labels)
    panel.set(xlim=(0, 1.18), xticks=np.linspace(0, 1, 6), ylim=(len(bars) - 0.5, -0.5), xlabel="mAP50 on the test set")
    panel.tick_params(axis="y", length=0)
    caption = "mAP50 is the mean over classes of the average precision at IoU 0.5. Each dot is a seed."
    if len(all_bars) > MAX_BAR_COUNT:
        caption += f" The first {MAX_BAR_COUNT} of {len(all_bars)} are shown."
    return Plot("summary", caption, figure)
