"""The interface that an annotation format implements."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from synthtrial.datasets.io.image_annotations import ImageAnnotations, ParseOptions

Loader = Callable[[Path], Any]
RecordsWithImages = list[tuple[ImageAnnotations, Path | None]]


@dataclass(frozen=True, kw_only=True)
class AnnotationFormat:
    """Describes how the files of one format are recognized and parsed.

    A format's module assigns an instance to `FORMAT`, and is listed in `study.annotation_formats.ANNOTATION_FORMATS`.
    """

    suffixes: tuple[str, ...]
    """The suffixes of its files, in lower case and with the dot."""
    parse: Callable[[Path, Any, ParseOptions], list[ImageAnnotations] | None]
    """Returns the records of a file from its path, its loaded content and the options, or None for another format."""
    file_name_pattern: str | None = None
    """A regular expression for its file names in lower case. Without one, the format is recognized by content alone."""
    companion_pattern: str | None = None
    """A regular expression for `directory/name` of the tool's other files, which are not parsed on their own."""
    loaders: Mapping[str, Loader] = field(default_factory=dict)
    """The function that loads a file's content, by suffix. `.json`, `.jsonl` and `.xml` have a default."""
    finalize: Callable[[RecordsWithImages, ParseOptions], None] | None = None
    """Resolves what one file cannot. It gets all records of this format in a dataset, each with its image."""


def skip_loading(file: Path) -> None:
    """Loads nothing from `file`. It is the loader of formats whose `parse` opens the file itself."""
