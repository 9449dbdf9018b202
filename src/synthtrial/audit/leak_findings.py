"""Describes data leakage as findings, each with its fix."""

from collections import defaultdict
from collections.abc import Iterator

from synthtrial.audit.leak_types import Comparison, Leak
from synthtrial.core.errors import format_list
from synthtrial.datasets.findings import Finding, Severity
from synthtrial.study.leakage import LeakKind

KIND_DESCRIPTIONS: dict[LeakKind, str] = {
    "same_bytes": "an exact duplicate in",
    "shared_parent": "pixels of a source image that is also in",
    "same_picture": "a near-duplicate in",
    "same_group": "the same group as an image in",
    "overlap": "a scene that overlaps one in",
    "pasted": "a pasted region in common with an image in",
}


def summarize_leaks(comparison: Comparison, leaks: list[Leak], removable_hashes: set[str]) -> Iterator[Finding]:
    """Yields one finding for the allowed `leaks` of each kind in `comparison`, and one for the others.

    `removable_hashes` are the source images that can be excluded without changing the evaluation set.
    """
    train_name = comparison.train.name
    leaks_by_kind = defaultdict(list)
    for leak in leaks:
        leaks_by_kind[leak.kind, leak.is_allowed].append(leak)
    for (kind, is_allowed), kind_leaks in leaks_by_kind.items():
        count = len({leak.image for leak in kind_leaks})
        example = kind_leaks[0]
        subject = f"1 image of '{train_name}' has" if count == 1 else f"{count} images of '{train_name}' have"
        severity: Severity = "warning"
        if is_allowed:
            hint = "The study accepts this under `leakage: allow`."
        elif not comparison.is_blocking:
            hint = "Results on the two test sets are not independent."
        else:
            severity = "error"
            fix = _describe_fix(comparison, kind_leaks, removable_hashes)
            hint = f"{fix}; or accept it with `leakage: {{allow: [{kind}]}}`."
        message = (
            f"data leakage ({kind}): {subject} {KIND_DESCRIPTIONS[kind]} '{comparison.evaluation.name}', such as this "
            f"one and {example.eval_image.path}. {hint}"
        )
        yield Finding(severity, "leak", example.image.path, None, message, dataset=train_name)


def _describe_fix(comparison: Comparison, leaks: list[Leak], removable_hashes: set[str]) -> str:
    required_sources = {leak.source for leak in leaks if leak.source.sha256 not in removable_hashes}
    if not required_sources:
        return "Pass the file list audit/exclude.csv to `exclude` in their `read`, or create the splits with `split`"
    paths = sorted({source.path or source.sha256 for source in required_sources})
    eval_name = comparison.evaluation.name
    return (
        f"Excluding {format_list(paths, 3)} would change '{eval_name}' too, so build '{comparison.train.name}' from "
        f"images that '{eval_name}' does not use, for instance from the `train` part of a `split`"
    )
