"""Assigns related images to groups, by the setting `group` or by what their file names reveal."""

import re
from collections.abc import Sequence
from pathlib import Path

from synthtrial.core.errors import UserError, format_list, suggest_choice
from synthtrial.core.files import compute_short_digest
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.file_parsers import read_prefix
from synthtrial.datasets.io.metadata import Columns
from synthtrial.datasets.io.naming import (
    VIDEO_FRAME,
    get_roboflow_export_root,
    get_suffix,
    normalize_name,
    parse_roboflow_source,
)
from synthtrial.datasets.io.provenance import HEADER_SIZE

ROBOFLOW_PROJECT = re.compile(r"roboflow\.com/(?!object-detection/undefined)([\w-]+/[\w-]+)")


def resolve_groups(group: str, columns: Columns, images: Sequence[Path], findings: list[Finding]) -> list[str | None]:
    """Returns the group of each of `images`. `group` is one of `columns`, or a regular expression for file names.

    An error for the images without a group is appended to `findings`.
    """
    column_names = {normalize_name(name): name for name in columns}
    column_name = group if group in columns else column_names.get(normalize_name(group))
    if column_name:
        groups = columns[column_name]
        explanation = f"have no value in the column `{column_name}`. Give each one."
    else:
        try:
            pattern = re.compile(group)
        except re.error as error:
            raise UserError(f"`group: {group}` is no metadata column and no regular expression ({error}).") from None
        groups = [_match_group(pattern, path.name) for path in images]
        hint = f"If it is meant as a column: {suggest_choice(group, columns)} Otherwise, make" if columns else "Make"
        explanation = (
            f"have names that `group: {group}` does not match. {hint} the pattern cover them, as `^(.*)_mp4|(.*)` does."
        )
    ungrouped = [path for path, value in zip(images, groups, strict=True) if not value]
    if ungrouped:
        message = f"{len(ungrouped)} images ({format_list((path.name for path in ungrouped), 3)}) {explanation}"
        findings.append(Finding("error", "no_group", ungrouped[0], None, message))
    return groups


def _match_group(pattern: re.Pattern[str], file_name: str) -> str | None:
    """Returns the text that `pattern` captures in `file_name`, or that it matches if it has no capture group."""
    match = pattern.search(file_name)
    if not match:
        return None
    text = "/".join(filter(None, match.groups())) if pattern.groups else match[0]
    return text or None


def infer_groups_from_names(
    images: Sequence[Path], descriptions: Sequence[Path]
) -> tuple[list[str | None], list[str | None]]:
    """Returns, for each of `images`, the video that it is a frame of, and the Roboflow upload that it is a copy of.

    The results are the same whichever split of a dataset is read. `descriptions` may name the Roboflow project.
    """
    project_ids: dict[Path, str] = {}
    for file in descriptions:
        if file.name.lower() == "readme.dataset.txt" or get_suffix(file.name) == ".yaml":
            match = ROBOFLOW_PROJECT.search(read_prefix(file, HEADER_SIZE))
            if match:
                project_ids.setdefault(file.parent, match[1])

    def get_project_id(export_root: Path) -> str:
        if export_root not in project_ids:
            project_ids[export_root] = compute_short_digest(export_root.resolve())
        return project_ids[export_root]

    videos: list[str | None] = []
    uploads: list[str | None] = []
    for image in images:
        source_stem = parse_roboflow_source(image.stem)
        export_root = get_roboflow_export_root(image.parent)
        uploads.append(source_stem and f"roboflow:{get_project_id(export_root)}/{normalize_name(source_stem)}")
        frame = VIDEO_FRAME.fullmatch(source_stem or image.stem)
        if not frame:  # The directory may name the video, as in `video_3/0012`.
            frame = VIDEO_FRAME.fullmatch(f"{export_root.name}/{image.stem}")
            export_root = get_roboflow_export_root(export_root.parent)
        videos.append(frame and f"video:{get_project_id(export_root)}/{normalize_name(frame[1])}")
    return videos, uploads
