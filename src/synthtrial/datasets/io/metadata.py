"""Joins the user's metadata table to the images."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from synthtrial.core.errors import format_list
from synthtrial.datasets.dataset import BOX_SCHEMA, IMAGE_SCHEMA
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.file_parsers import UnreadableFileError
from synthtrial.datasets.io.image_files import ImageFile
from synthtrial.datasets.io.image_index import ImageIndex
from synthtrial.datasets.io.image_lists import ListEntry, find_by_sha256, group_by_sha256, read_table_entries
from synthtrial.datasets.io.naming import normalize_name

Columns = dict[str, list[str | None]]


def join_metadata(
    file: Path, image_files: dict[Path, ImageFile], images: Sequence[Path], findings: list[Finding]
) -> Columns:
    """Returns the columns of the table `file`, in the order of `images`.

    Rows are matched to `image_files`, which include the excluded images. Mismatches are appended to `findings`.
    """
    entries = read_table_entries(file)
    if entries is None:
        raise UnreadableFileError(file, None, "has no column that names the images. Call it `filename` or `sha256`.")
    all_name_matches = ImageIndex(image_files).find_by_names([entry.name or "" for entry in entries], file.parent)
    paths_by_hash = group_by_sha256(image_files)
    unused_entries = []
    rows: dict[Path, ListEntry] = {}
    for entry, name_matches in zip(entries, all_name_matches, strict=True):
        matches = find_by_sha256(entry, paths_by_hash, file.parent) if entry.sha256 else name_matches
        if not matches:
            unused_entries.append(entry)
        elif len(matches) > 1 and not entry.sha256:
            message = f"'{entry.name}' may mean {format_list(matches, 3)}. Give its directory."
            findings.append(Finding("error", "metadata_conflict", file, entry.line, message))
            continue
        for path in matches:
            if rows.setdefault(path, entry).cells != entry.cells:
                message = f"line {rows[path].line} gives {path.name} other values. Keep one of the rows."
                findings.append(Finding("error", "metadata_conflict", file, entry.line, message))
    missing = [path.name for path in images if path not in rows]
    if missing:
        message = f"has no row for {len(missing)} of the {len(images)} images: {format_list(missing)}. Add them."
        findings.append(Finding("warning" if rows else "error", "metadata_missing", file, None, message))
    if unused_entries:
        names = format_list(entry.name or entry.sha256 for entry in unused_entries)
        message = f"{len(unused_entries)} rows match no image: {names}."
        findings.append(Finding("note", "metadata_unused", file, unused_entries[0].line, message))
    columns = {}
    for name in entries[0].cells if entries else ():
        values = [(rows[path].cells[name] or None) if path in rows else None for path in images]
        columns[name] = normalize_spellings(values)
    return columns


def normalize_spellings(values: list[str | None]) -> list[str | None]:
    """Returns `values` with the most frequent spelling for those that differ only in case, spaces or a final period.

    Single letters stay distinct.
    """
    counts = Counter(filter(None, values))
    keys = {value: _get_spelling_key(value) for value in counts}
    spellings = {keys[value]: value for value in sorted(counts, key=lambda value: (counts[value], value))}
    return [value and spellings[keys[value]] for value in values]


def _get_spelling_key(value: str) -> str:
    return " ".join(normalize_name(value).split()).rstrip(".,;") if len(value) > 1 else value


def rename_reserved_columns(columns: Columns, file: Path | None, findings: list[Finding]) -> Columns:
    """Returns `columns` with the prefix `metadata_` on reserved names, and notes each one on `file` in `findings`."""
    renamed = {}
    for name, values in columns.items():
        new_name = name
        while new_name in IMAGE_SCHEMA or new_name in BOX_SCHEMA or (new_name != name and new_name in columns):
            new_name = f"metadata_{new_name}"
        if new_name != name:
            message = f"the column `{name}` is renamed to `{new_name}`, since `{name}` is a reserved column."
            findings.append(Finding("note", "metadata_renamed", file, None, message))
        renamed[new_name] = values
    return renamed
