"""Reads users' lists of images, and applies those of the settings `exclude` and `manifest`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from synthtrial.core.csv_files import unescape_formula
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.file_parsers import UnreadableFileError, normalize_column_name, read_csv, read_lines
from synthtrial.datasets.io.formats.csv import IMAGE_COLUMNS
from synthtrial.datasets.io.image_files import ImageFile
from synthtrial.datasets.io.image_index import ImageIndex, describe_failed_lookup, resolve_path
from synthtrial.datasets.io.naming import is_image
from synthtrial.datasets.io.scope_options import DirectorySet

HASH_COLUMNS = ("sha256", "imagesha256", "sha256sum", "hash", "checksum")
NAME_COLUMNS = (*IMAGE_COLUMNS, "name", "id")
EXPORT_COLUMNS = ["filename", "split", "group", "unit"]  # the first columns of the `metadata.csv` of an export
SHA256_PATTERN = re.compile(r"(?<![^\s,;\"])[0-9a-fA-F]{64}(?![^\s,;\"])")


class ListEntry(NamedTuple):
    """One row of a list, which identifies an image by its name, its SHA-256 or both."""

    line: int
    sha256: str | None
    name: str | None
    cells: dict[str, str]  # the table's other columns


def read_table_entries(file: Path) -> list[ListEntry] | None:
    """Returns the rows of the CSV table `file`, or None if it has no column of image names or SHA-256s."""
    rows = read_csv(file, lambda row: any(normalize_column_name(cell) in HASH_COLUMNS + NAME_COLUMNS for cell in row))
    if rows is None:
        return None
    rows = ((line, [unescape_formula(cell) for cell in row]) for line, row in rows)
    header_line, header = next(rows)
    keys = [normalize_column_name(title) for title in header]
    if header[: len(EXPORT_COLUMNS)] == EXPORT_COLUMNS:
        keys = keys[:1]  # The other columns are metadata, even if they are called `image_path` or `checksum`.
    repeated = [title for title in header if title and header.count(title) > 1]
    if repeated:
        raise UnreadableFileError(file, header_line, f"has two columns called `{repeated[0]}`. Rename one.")
    body = [(line, row + [""] * (len(header) - len(row))) for line, row in rows if row != header]
    hash_index = next((keys.index(key) for key in HASH_COLUMNS if key in keys), None)
    name_index = _find_name_column(keys, body[0][1] if body else None)
    metadata_indices = [index for index, title in enumerate(header) if title and index not in (hash_index, name_index)]
    entries = []
    for line, row in body:
        if any(row[len(header) :]):
            raise UnreadableFileError(file, line, f"has {len(row)} cells for {len(header)} columns. Correct the row.")
        sha256 = "" if hash_index is None else row[hash_index].lower()
        if sha256 and not SHA256_PATTERN.fullmatch(sha256):
            raise UnreadableFileError(file, line, f"'{sha256:.80}' is not a SHA-256. Correct it, or rename the column.")
        name = "" if name_index is None else row[name_index]
        cells = {header[index]: row[index] for index in metadata_indices}
        entries.append(ListEntry(line, sha256 or None, name or None, cells))
    return entries


def _find_name_column(keys: list[str], first_row: list[str] | None) -> int | None:
    """Returns the index of the column of image names, preferring one in which `first_row` has an image's suffix."""
    indices = [keys.index(key) for key in NAME_COLUMNS if key in keys]
    for index in indices:
        if first_row and is_image(first_row[index]):
            return index
    return indices[0] if indices else None


def read_entries(file: Path) -> list[ListEntry]:
    """Returns the entries of `file`, which is a table with a header, or has one image on each line.

    Such a line has the image's name, its SHA-256, or both, as `sha256sum` prints them.
    """
    table_entries = read_table_entries(file)
    if table_entries is not None:
        return table_entries
    entries = []
    for line, text in read_lines(file):
        sha256 = SHA256_PATTERN.search(text)
        name = SHA256_PATTERN.sub("", text, count=1).strip(' \t,;*"')
        if sha256 or name:
            entries.append(ListEntry(line, sha256[0].lower() if sha256 else None, name or None, {}))
    return entries


def group_by_sha256(image_files: dict[Path, ImageFile]) -> dict[str, list[Path]]:
    """Returns the paths of `image_files` by their SHA-256."""
    paths_by_hash = defaultdict(list)
    for path, image_file in image_files.items():
        paths_by_hash[image_file.sha256].append(path)
    return dict(paths_by_hash)


def find_by_sha256(entry: ListEntry, paths_by_hash: dict[str, list[Path]], directory: Path) -> list[Path]:
    """Returns the images with the SHA-256 of `entry`, whose list is in `directory`.

    The entry's name selects among identical files, so that the test image of a leaked pair can be retained.
    """
    paths = paths_by_hash.get(entry.sha256 or "", [])
    if entry.name and len(paths) > 1:
        return ImageIndex(paths).find_by_name(entry.name, directory) or paths
    return paths


def find_excluded_images(
    exclude_paths: Iterable[Path], image_files: dict[Path, ImageFile], missing: list[Path], findings: list[Finding]
) -> set[Path]:
    """Returns the images that are below the directories, or named in the lists, of `exclude_paths`.

    They are among `image_files` and `missing`, the images that only annotations mention. Each exclusion, and each
    name that matches no single image, is appended to `findings`.
    """
    index = ImageIndex([*image_files, *missing])
    paths_by_hash = group_by_sha256(image_files)
    excluded = set()
    for file in exclude_paths:
        if file.is_dir():
            findings.append(Finding("note", "excluded", file, None, "is excluded, with all files below it."))
            excluded.update(_filter_by_directory(index.images, file))
            continue
        for entry in read_entries(file):
            name = entry.name or ""
            if entry.sha256:
                matches = find_by_sha256(entry, paths_by_hash, file.parent)
            elif name.endswith(("/", "\\")) and resolve_path(file.parent, name).is_dir():
                matches = _filter_by_directory(index.images, resolve_path(file.parent, name))
            else:
                matches = index.find_by_name(name, file.parent, strict=True)
                if not matches and Path(name).is_absolute() and Path(name).is_file():
                    continue  # It belongs to another dataset: the audit writes one list for all.
                if len(matches) != 1:
                    message = describe_failed_lookup(name, matches, "Correct it.")
                    findings.append(Finding("error", "exclude_unmatched", file, entry.line, message))
                    continue
            findings += [Finding("note", "excluded", file, entry.line, f"{path} is excluded.") for path in matches]
            excluded.update(matches)
    return excluded


def _filter_by_directory(images: Iterable[Path], directory: Path) -> list[Path]:
    directories = DirectorySet([directory])
    return [image for image in images if image in directories]


def check_manifest(file: Path, image_files: dict[Path, ImageFile], excluded: set[Path]) -> Iterator[Finding]:
    """Yields the differences between the manifest `file` and `image_files`. It need not list `excluded` images."""
    entries = read_entries(file)
    paths_by_hash = group_by_sha256(image_files)
    all_name_matches = ImageIndex(image_files).find_by_names([entry.name or "" for entry in entries], file.parent)
    unlisted = dict.fromkeys(path for path in image_files if path not in excluded)
    has_mismatch = False
    for entry, name_matches in zip(entries, all_name_matches, strict=True):
        exact_matches = [path for path in name_matches if entry.sha256 in (None, image_files[path].sha256)]
        matches = exact_matches or name_matches or paths_by_hash.get(entry.sha256 or "", [])
        path = next((path for path in matches if path in unlisted), None)
        if not matches or (name_matches and not exact_matches):
            has_mismatch = True
            reason = "has another SHA-256 than in the manifest" if matches else "is in the manifest, not in the dataset"
            message = f"'{entry.name or entry.sha256}' {reason}. Restore the image, or update the manifest."
            yield Finding("error", "manifest_mismatch", file, entry.line, message)
        elif entry.name and not name_matches:
            yield Finding("note", "manifest_renamed", file, entry.line, f"'{entry.name}' is now {path or matches[0]}.")
        if path:
            del unlisted[path]
    for path in unlisted:
        yield Finding("error", "manifest_mismatch", path, None, f"is not in {file}. Add it there, or `exclude` it.")
    if not has_mismatch and not unlisted:
        criterion = "content" if all(entry.sha256 for entry in entries) else "name"
        message = f"its {len(entries)} images match the dataset by {criterion}."
        yield Finding("note", "manifest_match", file, None, message)
