"""Which regime to train with, and what to do next."""

from collections.abc import Sequence

from synthtrial.experiments.diagnose import find_helpful_factors
from synthtrial.summary.contrasts import has_invalid_labels
from synthtrial.summary.model import Action, ContrastSummary, Recommendation
from synthtrial.summary.tables import StudyTables


def build_recommendation(tables: StudyTables, main_contrasts: Sequence[ContrastSummary]) -> Recommendation:
    """Returns the next steps that follow from `main_contrasts` and from the diagnosis in `tables`.

    A regime is recommended only if it beats its baseline in an unconfounded contrast. Otherwise the baseline stands,
    unless its labels are invalid.
    """
    repairs = find_helpful_factors(tables.get_table("causes")) if tables.has_rows("causes") else []
    if not main_contrasts:
        candidates = [(detector, regime) for detector in tables.detectors for regime in tables.list_regimes(detector)]
        if len(candidates) != 1 or has_invalid_labels(tables, candidates[0][1]):
            return Recommendation(repairs=repairs)
        detector, regime = candidates[0]
        return Recommendation(detector=detector, regime=regime, repairs=repairs)
    contrast = _select_best_contrast(main_contrasts)
    action = _choose_action(contrast)
    regime = contrast.regime if contrast.verdict == "helps" and not contrast.is_confounded else contrast.baseline
    if has_invalid_labels(tables, regime):
        return Recommendation(action=action, repairs=repairs)
    return Recommendation(
        action=action,
        detector=contrast.detector,
        regime=regime,
        repairs=repairs,
        power_analysis=contrast.power_analysis if action == "keep_baseline" else None,
    )


def _select_best_contrast(contrasts: Sequence[ContrastSummary]) -> ContrastSummary:
    """Returns the contrast with the largest gain, among those whose preferred regime no other regime beats."""
    beaten_regimes = {contrast.baseline for contrast in contrasts if contrast.verdict == "helps"}
    beaten_regimes |= {contrast.regime for contrast in contrasts if contrast.verdict == "hurts"}
    candidates = []
    for contrast in contrasts:
        preferred_regime = contrast.regime if contrast.verdict == "helps" else contrast.baseline
        if preferred_regime not in beaten_regimes:
            candidates.append(contrast)
    return max(candidates or contrasts, key=lambda contrast: (contrast.verdict == "helps", contrast.difference.mean))


def _choose_action(contrast: ContrastSummary) -> Action:
    if contrast.get_confounds("invalid_labels"):
        return "fix_labels"
    if contrast.get_confounds("exposure"):
        return "set_mix"
    do_both_underfit = len(contrast.get_confounds("poor_fit")) == 2
    if contrast.get_confounds("floor") or do_both_underfit:
        return "improve_training"
    if contrast.verdict == "helps":
        return "adopt_regime"
    if contrast.withheld == "one_seed":
        return "add_seeds"
    if contrast.withheld in ("few_units", "rare_class"):
        return "add_test_images"
    return "keep_baseline"
