"""Checks the stored detections of a `command` detector for lost and repeated images.

They run at scoring, not in the job: only then are the test labels known, and `complete: true` then retrains nothing.
"""

from collections.abc import Sequence

from synthtrial.core.errors import UserError
from synthtrial.detectors.kind import Evaluation
from synthtrial.detectors.predictions.completeness import require_images_with_objects, require_no_duplicates
from synthtrial.detectors.predictions.consistency import require_same_classes, summarize_run

MISSING_IMAGES_HINT = (
    "If the program processed them and found nothing, set `complete: true` in the detector, which retrains nothing, or "
    'let it write {"images": [{"id": ...}, ...], "annotations": [...]}.'
)


def validate_program_output(evaluations: Sequence[Evaluation], is_complete: bool) -> None:
    """Raises `UserError` if one of `evaluations` repeats an image or, unless `is_complete`, lacks an image or class."""
    # A program without a detection in any run scores 0 everywhere, which favors no regime.
    if all(evaluation.read_stored_detections().is_empty() for evaluation in evaluations):
        return
    summaries = []
    for evaluation in evaluations:
        source = f"the {{out}} file of {evaluation.run} on '{evaluation.eval_set}'"
        rows = evaluation.read_stored_detections()
        detections = rows.drop_nulls("class")
        try:
            if not is_complete:
                require_images_with_objects(set(rows["image_id"].unique()), evaluation.dataset, MISSING_IMAGES_HINT)
            require_no_duplicates(detections, evaluation.dataset, is_complete)
        except UserError as error:
            raise UserError(
                f"{source}: {error} To repeat the run, fix the program or delete {evaluation.store_directory}."
            ) from None
        summaries.append(summarize_run(source, evaluation.run, evaluation.eval_set, evaluation.dataset, detections))
    if not is_complete:
        require_same_classes(summaries)
