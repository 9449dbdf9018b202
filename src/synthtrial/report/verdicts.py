"""The labels and colors of verdicts."""

from synthtrial.report.blocks import Tone

VERDICT_TONES: dict[str, Tone] = {
    "helps": "positive",
    "hurts": "negative",
    "no_effect": "neutral",
    "inconclusive": "caution",
}
WITHHELD_LABELS = {
    "one_seed": "one seed",
    "few_units": "too few independent groups",
    "rare_class": "depends on a rare class",
    "no_variance": "no variance",
    "floor": "both scores near zero",
    "holm": "not significant after Holm correction",
    "control": "no better than its control",
    "symptom": "follows from another factor",
}


def format_verdict(verdict: str, withheld: str | None) -> str:
    """Returns `verdict` as text, with the reason `withheld` in parentheses if there is one."""
    label = verdict.replace("_", " ")
    return f"{label} ({WITHHELD_LABELS[withheld]})" if withheld else label
