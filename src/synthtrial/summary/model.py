"""The models of summary.json. Their field names are public, and all scores and differences are mAP50."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

SUMMARY_FORMAT = 1
Verdict = Literal["helps", "hurts", "no_effect", "inconclusive"]
Outcome = Literal[Verdict, "scores_lower", "helps_in_some", "helps_in_none", "not_tested"]
Action = Literal[
    "fix_labels", "set_mix", "improve_training", "adopt_regime", "add_seeds", "add_test_images", "keep_baseline"
]
SIGNIFICANT_VERDICTS = ("helps", "hurts")
# With one of these confounds, a difference says nothing about the value of the training data.
INVALIDATING_CONFOUNDS = ("exposure", "invalid_labels")


class SummaryModel(BaseModel):
    """An immutable part of the summary. JSON has no NaN or infinity, so such a value is written as null."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="null")


class Estimate(SummaryModel):
    """A mean and its 95% confidence interval over seeds and test images. Each is None where it is undefined."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_row(cls, row: dict[str, Any], prefix: str = "") -> Self:
        """Returns the estimate in the columns `mean`, `low` and `high` of `row`, each named with `prefix`."""
        return cls(mean=row[f"{prefix}mean"], low=row[f"{prefix}low"], high=row[f"{prefix}high"])


class Score(SummaryModel):
    """One metric of a detector and a regime on one evaluation set."""

    detector: str
    regime: str
    eval_set: str
    mean: float
    sd: float | None
    low: float | None
    high: float | None
    seed_low: float | None
    """With `seed_high`, the bootstrap interval over seeds alone."""
    seed_high: float | None
    seed_values: list[float]


class Confound(SummaryModel):
    """A difference between runs other than their training data, or another reason to doubt a comparison."""

    kind: str
    message: str
    detector: str | None = None
    """Set on a study-wide confound that concerns one of several detectors."""


class SampleSizePlan(SummaryModel):
    """The expected precision of a contrast with a number of seeds and of test images."""

    seed_count: int
    test_image_count: int
    interval_width: float
    power: float
    extra_training_seconds: float | None


class PowerAnalysis(SummaryModel):
    """What it would take for an inconclusive contrast to detect a true gain of `effect`."""

    effect: float
    target_power: float
    current_power: float
    is_sufficient: bool
    """Whether `current_power` reaches `target_power`. The other fields are filled only if it does not."""
    sufficient_plans: list[SampleSizePlan] = []
    """The smallest plans that reach `target_power`: overall, with more seeds alone, and with more images alone."""
    largest_plan: SampleSizePlan | None = None
    doubled_seeds: SampleSizePlan | None = None
    doubled_test_images: SampleSizePlan | None = None
    better_to_add: Literal["seeds", "test_images"] | None = None


class ContrastKey(SummaryModel):
    """The names that identify a contrast."""

    detector: str
    regime: str
    baseline: str


class ContrastSummary(ContrastKey):
    """The seed-paired difference between a regime and its baseline on one test set."""

    eval_set: str
    verdict: Verdict
    withheld: str | None
    """Why there is no verdict, as in contrasts.parquet."""
    regime_score: float
    """With `baseline_score`, the mean over the seeds that both regimes have."""
    baseline_score: float
    difference: Score
    """The difference over all classes."""
    gain: Estimate
    """The difference without `rare_classes`, on which the verdict rests."""
    rare_classes: str | None
    p_holm: float | None
    seed_count: int
    group_count: int
    """The number of independent groups of test images with objects."""
    added_datasets: list[str]
    """What the regime trains on besides all of the baseline's datasets. It is empty if the regime omits any."""
    is_only_such_addition: bool
    """Whether no other contrast of the study has the same `added_datasets`."""
    confounds: list[Confound]
    has_invalid_labels_on_higher_side: bool
    power_analysis: PowerAnalysis | None

    @property
    def key(self) -> ContrastKey:
        return ContrastKey(detector=self.detector, regime=self.regime, baseline=self.baseline)

    def get_confounds(self, *kinds: str) -> list[Confound]:
        """Returns the confounds of `kinds`, in the order of `kinds`."""
        return [confound for kind in kinds for confound in self.confounds if confound.kind == kind]

    @property
    def is_confounded(self) -> bool:
        """Whether a confound invalidates the contrast as a comparison of training data."""
        return bool(self.get_confounds(*INVALIDATING_CONFOUNDS))

    @property
    def is_nonsignificant(self) -> bool:
        """Whether the contrast is inconclusive only because its confidence interval includes zero."""
        is_testable = self.gain.high is not None and not self.withheld and not self.is_confounded
        return self.verdict == "inconclusive" and is_testable


class ImageCount(SummaryModel):
    """A number of additional real images. Beyond the ends of the measured learning curve it is only a bound."""

    value: float
    relation: Literal["equal", "more_than", "fewer_than"] = "equal"

    @property
    def is_bound(self) -> bool:
        return self.relation != "equal"


class WorthPoint(SummaryModel):
    """What the synthetic set adds at one size of the real training set."""

    real_image_count: int
    real_score: Score
    mixed_score: Score
    verdict: Verdict
    withheld: str | None
    gain: Estimate
    equivalent: ImageCount | None
    """The real-image equivalent of the gain, with the confidence limits `equivalent_low` and `equivalent_high`."""
    equivalent_low: ImageCount | None
    equivalent_high: ImageCount | None
    is_largest_size: bool
    power_analysis: PowerAnalysis | None

    @property
    def is_untestable(self) -> bool:
        """Whether the verdict is withheld for a reason other than multiple comparisons."""
        return self.withheld not in (None, "holm")

    @property
    def has_measured_equivalent(self) -> bool:
        """Whether the synthetic set helps, and the learning curve has larger sizes to compare the gain with."""
        return self.verdict == "helps" and self.equivalent is not None and not self.is_largest_size

    @property
    def is_equivalent_estimable(self) -> bool:
        """False if the estimate lies off the learning curve, and its interval covers the entire curve."""
        counts = (self.equivalent, self.equivalent_low, self.equivalent_high)
        is_unbounded = all(count is not None and count.is_bound for count in counts)
        return not is_unbounded or self.equivalent_low == self.equivalent_high


class WorthSummary(SummaryModel):
    """The experiment `worth` with one detector."""

    detector: str
    synthetic: str
    verdict: Verdict
    points: list[WorthPoint]
    """In order of increasing size."""
    main_gain: WorthPoint | None
    """The largest size with a measured real-image equivalent, or else the largest at which the set helps."""
    first_loss: WorthPoint | None


class FactorEffect(SummaryModel):
    """What repairing one factor of the sim-to-real domain gap gains."""

    factor: str
    verdict: Verdict
    withheld: str | None
    gain: Estimate
    gain_over_control: Estimate
    differs: bool
    """Whether the synthetic and real sets measurably differ in this factor."""
    findings: list[str]
    """The audit's descriptions of the differences, the largest first."""
    power_analysis: PowerAnalysis | None


class DiagnosisSummary(SummaryModel):
    """The experiment `diagnose` with one detector."""

    detector: str
    synthetic: str
    synthetic_score: Score | None
    repaired_score: Score | None
    real_score: Score | None
    domain_gap: Estimate
    """The score of training on real images, minus that of training on the synthetic set."""
    combined_gain: Estimate
    unexplained_gap: Estimate
    tested_factors: list[FactorEffect]
    """The causes come first, and larger gains before smaller ones."""
    untested_factors: list[str]
    differing_untested_factors: list[str]

    @property
    def causes(self) -> list[FactorEffect]:
        """The factors whose repair helps."""
        return [effect for effect in self.tested_factors if effect.verdict == "helps"]


class SubsetEffect(SummaryModel):
    """What the synthetic images with one metadata value contribute, beyond as many random ones."""

    column: str
    value: str
    image_count: int
    regime: str
    baseline: str
    verdict: Verdict
    withheld: str | None
    gain: Estimate
    is_removable: bool
    power_analysis: PowerAnalysis | None


class AblationSummary(SummaryModel):
    """The experiment `ablate` with one detector."""

    detector: str
    synthetic: str
    verdict: Verdict
    """`hurts` if any subset hurts, else `helps` if any helps, else `inconclusive`."""
    subsets: list[SubsetEffect]


class Observation(SummaryModel):
    """A difference from the real images that the audit measured, and that no experiment has tested."""

    dataset: str | None
    """The subject of `message`, or None if `message` is a full sentence."""
    message: str


class EvalSetSummary(SummaryModel):
    """The primary test set."""

    name: str
    image_count: int
    fold_count: int | None
    has_repeated_splits: bool
    """Whether the folds are repeated random splits, and not k-fold cross-validation."""
    grouping_notes: list[str]
    """The audit's descriptions of its independent groups."""


class Limitations(SummaryModel):
    """What limits every number of the study."""

    is_test_set_simulated: bool
    allowed_leak_count: int
    leaked_eval_sets: list[str]
    confounds: list[Confound]


class Recommendation(SummaryModel):
    """The next steps."""

    action: Action | None = None
    """None if the study has no contrast."""
    detector: str | None = None
    regime: str | None = None
    """The regime to train with, or None if the study supports none."""
    repairs: list[str] = []
    """The factors whose repair helps some detector and hurts none."""
    power_analysis: PowerAnalysis | None = None


class Summary(SummaryModel):
    """The conclusions of a study."""

    summary_format: int = SUMMARY_FORMAT
    results_format: int
    """The format of the tables. One below the current format marks the results of an earlier release."""
    study: str
    verdict: Verdict | None
    """That of the primary contrast, but `inconclusive` if a confound invalidates it."""
    gain: float | None
    """The primary contrast's difference without rare classes, with its confidence limits."""
    gain_low: float | None
    gain_high: float | None
    recipe: str | None
    """The recommended regime."""
    score: float | None
    """Its score on the primary test set. That set also selected it, so the score can be optimistically biased."""
    score_low: float | None
    score_high: float | None
    outcome: Outcome
    """The answer to "Does it help?", over all main contrasts."""
    margin: float
    unfinished_runs: list[str]
    primary_contrast: ContrastKey | None
    main_contrasts: list[ContrastKey]
    """The contrasts on which `outcome` rests: if possible, those that add data to their baseline unconfounded."""
    recommendation: Recommendation
    limitations: Limitations
    detectors: list[str]
    test_sets: list[str]
    test_set: EvalSetSummary
    """The first of `test_sets`."""
    scores: list[Score]
    contrasts: list[ContrastSummary]
    worth: list[WorthSummary]
    diagnoses: list[DiagnosisSummary]
    ablations: list[AblationSummary]
    observations: list[Observation]

    @property
    def primary_set_contrasts(self) -> list[ContrastSummary]:
        """The contrasts on the primary test set."""
        return [contrast for contrast in self.contrasts if contrast.eval_set == self.test_set.name]

    def find_contrast(self, key: ContrastKey | None) -> ContrastSummary | None:
        """Returns the contrast `key` on the primary test set, or None if it is not between two declared regimes."""
        return next((contrast for contrast in self.primary_set_contrasts if contrast.key == key), None)
