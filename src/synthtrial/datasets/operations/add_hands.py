"""The operation `add_hands` composites a hand, cut out of other images, onto each image's largest object."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from synthtrial.core.errors import UserError, format_list
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset, get_pixel_path
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.hands.compositing import add_hand
from synthtrial.datasets.hands.cutout import HandCutout, extract_hand
from synthtrial.datasets.hands.environment import MODEL_PATH, PYTHON_PATH
from synthtrial.datasets.hands.landmarks import find_hands
from synthtrial.datasets.imaging.derive import DerivedImage, create_rng, derive_dataset
from synthtrial.datasets.imaging.labeled_image import LabeledImage, Row
from synthtrial.study.derivations import AddHands

MAX_IMAGE_COUNT = 2000  # to search for hands, since every cutout stays in memory
MIN_RECOMMENDED_CUTOUT_COUNT = 5
DECODE_SIZE = 1000  # pixels


def build_dataset(spec: AddHands, context: Context) -> Dataset:
    """Returns a copy of each image of `spec.add_hands` with a hand from `spec.cutouts_from`, and the same labels."""
    source = context.library[spec.add_hands]
    cutouts, cutout_parents, finding = _extract_cutouts(spec, context)

    def derive_images(row: Row, image: LabeledImage) -> Iterator[DerivedImage]:
        pixels, cutout_index = add_hand(image, cutouts, create_rng(spec.seed, row, "hands"))
        yield DerivedImage(replace(image, pixels=pixels), "hands", cutout_parents[cutout_index])

    dataset = derive_dataset(source, derive_images, context, keep_labels=True)
    return replace(dataset, findings=(*dataset.findings, finding))


def _extract_cutouts(spec: AddHands, context: Context) -> tuple[list[HandCutout], list[list[str]], Finding]:
    """Returns the cutouts in order of their images' content, the parents of each, and a finding with the counts."""
    python = _resolve_tool_path(spec.python, PYTHON_PATH, "python", context)
    model = _resolve_tool_path(spec.model, MODEL_PATH, "model", context)
    rows_by_hash: dict[str, Row] = {}
    for reference in spec.cutouts_from:
        rows_by_hash |= {row["sha256"]: row for row in context.library[reference].images.iter_rows(named=True)}
    rows = [rows_by_hash[sha256] for sha256 in sorted(rows_by_hash)[:MAX_IMAGE_COUNT]]
    hands_by_row = find_hands([get_pixel_path(row) for row in rows], python, model)
    hands = [(row, hand) for row, row_hands in zip(rows, hands_by_row, strict=True) for hand in row_hands]
    extracted = context.map_parallel(
        lambda pair: extract_hand(load_rgb(get_pixel_path(pair[0]), DECODE_SIZE), pair[1]), hands
    )
    cutouts = []
    cutout_parents = []
    for cutout, (row, _) in zip(extracted, hands, strict=True):
        if cutout:
            cutouts.append(cutout)
            cutout_parents.append(row["parents"])

    searched = len(rows) if len(rows) == len(rows_by_hash) else f"{len(rows)} of the {len(rows_by_hash)}"
    message = (
        f"MediaPipe detected {len(hands)} hands in {searched} images of {format_list(spec.cutouts_from)}, "
        f"and {len(cutouts)} gave usable cutouts."
    )
    hint = "Add images of a bare hand and wrist, in front of a background that is not skin-colored."
    if not cutouts:
        raise UserError(f"`cutouts_from`: {message} {hint}")
    finding = Finding("note", "hand_cutouts", None, None, message, dataset=context.name)
    if len(cutouts) < MIN_RECOMMENDED_CUTOUT_COUNT:
        finding = replace(finding, severity="warning", message=f"{message} A detector can overfit to so few. {hint}")
    return cutouts, cutout_parents, finding


def _resolve_tool_path(configured_path: Path | None, default_path: Path, key: str, context: Context) -> Path:
    """Returns `configured_path`, the value of the setting `key`, or else `default_path` in the study's tools."""
    directory = context.library.directory.parent / "tools" / "hands"
    path = configured_path or directory / default_path
    if not path.is_file():
        hint = (
            f"Correct `{key}`." if configured_path else f"Delete {directory} and run the study again, or set `{key}`."
        )
        raise UserError(f"{path} is missing. {hint}")
    return path
