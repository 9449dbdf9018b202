"""Detects the format of an annotation file, and parses it.

To add a format, write a module that assigns an `interface.AnnotationFormat` to `FORMAT`, and list the module in
`study.annotation_formats.ANNOTATION_FORMATS`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from synthtrial.core.errors import join_with_and
from synthtrial.datasets.io.file_parsers import UnreadableFileError, read_json, read_json_lines, read_xml
from synthtrial.datasets.io.formats.coco import compact_segmentation
from synthtrial.datasets.io.formats.interface import AnnotationFormat, Loader, RecordsWithImages
from synthtrial.datasets.io.image_annotations import ImageAnnotations, ParseOptions
from synthtrial.datasets.io.naming import get_suffix
from synthtrial.study.annotation_formats import ANNOTATION_FORMATS

FORMATS: dict[str, AnnotationFormat] = {
    name: import_module(module).FORMAT for name, module in ANNOTATION_FORMATS.items() if module
}
DEFAULT_LOADERS: dict[str, Loader] = {
    ".json": partial(read_json, object_hook=compact_segmentation),
    ".jsonl": read_json_lines,
    ".xml": read_xml,
}
COMPANION_FILE = re.compile(
    "|".join(f"(?:{entry.companion_pattern})" for entry in FORMATS.values() if entry.companion_pattern)
)


def is_companion_file(file: Path) -> bool:
    """Returns whether `file` is one of a tool's other outputs, which is not parsed on its own."""
    return bool(COMPANION_FILE.fullmatch("/".join(file.parts[-2:]).lower()))


def has_companions(file: Path) -> bool:
    """Returns whether parsing `file` may open other files too."""
    return bool(_match_file_name(file, None))


def parse_annotation_file(file: Path, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns the records in `file`, or None if it is in no format of `FORMATS` that `options` allows.

    The formats that match the file's name are tried first, and then those that are recognized by content alone. Raises
    `UnreadableFileError` if the file is malformed, or if several formats accept it.
    """
    requested_format = options.spec.format
    candidates = _match_suffix(get_suffix(file.name), requested_format)
    recognized_by_content = [name for name in candidates if FORMATS[name].file_name_pattern is None]
    loaded_contents: dict[Loader, Any] = {}
    for names in (_match_file_name(file, requested_format), recognized_by_content):
        records_by_format = {}
        for name in names:
            records = _parse_with_format(FORMATS[name], file, options, loaded_contents)
            if records is not None:
                records_by_format[name] = records
        if len(records_by_format) > 1:
            reason = f"matches the formats {join_with_and(list(records_by_format))}. Set `format` to the right one."
            raise UnreadableFileError(file, None, reason)
        if records_by_format:
            return next(iter(records_by_format.values()))
    return None


def finalize_annotations(pairs: Iterable[tuple[ImageAnnotations, Path | None]], options: ParseOptions) -> None:
    """Calls each format's `finalize` with `options` and its part of `pairs`: a dataset's records with their images."""
    pairs_by_format: dict[str, RecordsWithImages] = defaultdict(list)
    for pair in pairs:
        pairs_by_format[pair[0].format].append(pair)
    for name, format_pairs in pairs_by_format.items():
        finalize = FORMATS[name].finalize if name in FORMATS else None
        if finalize:
            finalize(format_pairs, options)


def _parse_with_format(
    annotation_format: AnnotationFormat, file: Path, options: ParseOptions, loaded_contents: dict[Loader, Any]
) -> list[ImageAnnotations] | None:
    """Parses `file`. Formats that have the same loader share its result through `loaded_contents`."""
    suffix = get_suffix(file.name)
    loader = annotation_format.loaders.get(suffix) or DEFAULT_LOADERS[suffix]
    if loader not in loaded_contents:
        loaded_contents[loader] = loader(file)
    try:
        return annotation_format.parse(file, loaded_contents[loader], options)
    except KeyError as error:
        raise UnreadableFileError(file, None, f"an entry lacks {error}. Export it again.") from None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UnreadableFileError(file, None, f"an entry is malformed ({error}). Export it again.") from None


def _match_file_name(file: Path, requested_format: str | None) -> list[str]:
    names = []
    for name in _match_suffix(get_suffix(file.name), requested_format):
        pattern = FORMATS[name].file_name_pattern
        if pattern and re.fullmatch(pattern, file.name.lower()):
            names.append(name)
    return names


@cache
def _match_suffix(suffix: str, requested_format: str | None) -> list[str]:
    return [name for name, entry in FORMATS.items() if requested_format in (None, name) and suffix in entry.suffixes]
