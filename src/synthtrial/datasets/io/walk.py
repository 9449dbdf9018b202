"""Lists a directory's files by kind, without opening any."""

import os
import re
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file_stats
from synthtrial.core.results import MARKER_NAME
from synthtrial.datasets.io.naming import IMAGE_SUFFIXES, LABEL_SUFFIXES, get_suffix, is_description

ACCESSED_PATHS: ContextVar[dict[str, str]] = ContextVar("accessed_paths")  # the `hash_file_stats` of each path
MAX_FILE_COUNT = 2_000_000
MAX_DEPTH = 40
NON_UTF8_NAME = re.compile("(?<![^/])[^/\ud800-\udfff]*[\ud800-\udfff][^/]*")
IGNORED_DIRECTORIES = frozenset({".ipynb_checkpoints", "__macosx", "@eadir", "$recycle.bin", ".appledouble"})
MASK_DIRECTORIES = frozenset({"segmentationclass", "segmentationobject"})
IGNORED_FILES = frozenset({".ds_store", "thumbs.db", "desktop.ini"})


@dataclass
class DirectoryListing:
    """The files of a directory, classified by name."""

    images: list[Path] = field(default_factory=list)
    labels: list[Path] = field(default_factory=list)  # files whose suffix an annotation format uses
    descriptions: list[Path] = field(default_factory=list)
    ignored_files: list[Path] = field(default_factory=list)


def record_access(path: Path) -> Path:
    """Returns `path`, and records its state, since a layout that depends on it is valid only while it is unchanged."""
    accessed_paths = ACCESSED_PATHS.get(None)
    if accessed_paths is not None and str(path) not in accessed_paths:
        accessed_paths[str(path)] = hash_file_stats([path])
    return path


def list_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Returns the entries of `directory` in order of name, or none if it does not exist."""
    try:
        with os.scandir(record_access(directory)) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UserError(f"{directory}: cannot be listed ({error.strerror}). Check its permissions.") from None


def is_directory(entry: os.DirEntry[str]) -> bool:
    """Returns whether `entry` is a directory or a symbolic link to one."""
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def walk_directory(root: Path, recursive: bool = True) -> DirectoryListing:
    """Returns the files in `root` in order of name, with those of its subdirectories if `recursive`.

    Symbolic links are followed, except where they form a cycle. Results directories below `root` are skipped.
    """
    listing = DirectoryListing()
    file_count = 0
    pending: list[tuple[Path, tuple[str, ...], bool]] = [(root, (), False)]
    while pending:
        directory, ancestors, is_ignored = pending.pop()
        real_path = os.path.realpath(directory)
        entries = list_entries(directory)
        names = {entry.name for entry in entries}
        if real_path in ancestors or (ancestors and MARKER_NAME in names):
            continue
        file_count += len(entries)
        if file_count > MAX_FILE_COUNT or len(ancestors) > MAX_DEPTH:
            raise UserError(
                f"{root}: contains over {MAX_FILE_COUNT:,} files or over {MAX_DEPTH} levels of directories. "
                "Read a subdirectory."
            )
        invalid_name = NON_UTF8_NAME.search("/".join(names))
        if invalid_name:
            raise UserError(f"{directory}: the name {invalid_name[0]!a} is not UTF-8. Rename it.")
        subdirectories = []
        for entry in entries:
            if is_directory(entry):
                has_ignored_name = entry.name.lower() in IGNORED_DIRECTORIES | MASK_DIRECTORIES
                if recursive and (has_ignored_name or not entry.name.startswith(".")):
                    subdirectories.append(
                        (directory / entry.name, (*ancestors, real_path), is_ignored or has_ignored_name)
                    )
            elif entry.is_symlink() or entry.is_file():  # A broken link is reported when it is read.
                _classify_file(listing, directory, entry.name, is_ignored or _is_checkpoint(entry.name, names))
        pending += reversed(subdirectories)
    return listing


def _is_checkpoint(name: str, sibling_names: set[str]) -> bool:
    return "-checkpoint." in name and name.replace("-checkpoint.", ".") in sibling_names


def _classify_file(listing: DirectoryListing, directory: Path, name: str, is_ignored: bool) -> None:
    suffix = get_suffix(name)
    # Other NumPy files are depth maps and point clouds, far too large to track as inputs.
    is_data = suffix in IMAGE_SUFFIXES or suffix in LABEL_SUFFIXES or (suffix == ".npy" and "box_2d" in name.lower())
    if is_ignored or name.lower() in IGNORED_FILES or (is_data and name.startswith((".", "~$"))):
        listing.ignored_files.append(directory / name)
    elif suffix in IMAGE_SUFFIXES:
        listing.images.append(directory / name)
    elif not name.startswith("."):
        if is_data:
            listing.labels.append(directory / name)
        if is_description(name):
            listing.descriptions.append(directory / name)
