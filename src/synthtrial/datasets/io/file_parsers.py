"""Reads text, JSON, XML, YAML, CSV and NumPy files, with limits on their size and depth."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser
from ruamel.yaml import YAML, YAMLError

from synthtrial.core.errors import UserError
from synthtrial.datasets.io.naming import split_words

MB = 2**20
MAX_JSON_BYTES = 512 * MB
MAX_TEXT_BYTES = 128 * MB
MAX_YAML_BYTES = MB
MAX_ARRAY_BYTES = 16 * MB
MAX_XML_DEPTH = 50
MAX_HEADER_SEARCH_ROWS = 20
MAX_HEADER_SEARCH_LENGTH = 65536
csv.field_size_limit(MAX_TEXT_BYTES)  # Label Studio puts all shapes of an image into one cell.
NumberedRows = Iterator[tuple[int, list[str]]]


class UnreadableFileError(UserError):
    """One file cannot be parsed. Readers catch it and continue, so that all errors are reported at once."""

    def __init__(self, file: Path, line: int | None, reason: str) -> None:
        location = f"{file}:{line}" if line else str(file)
        super().__init__(f"{location}: {reason}")
        self.file = file
        self.line = line
        self.reason = reason


def read_bytes(file: Path, max_bytes: int) -> bytes:
    """Returns the content of `file`. Raises `UserError` if it is larger than `max_bytes`."""
    try:
        size = file.stat().st_size
        if size > max_bytes:
            raise UserError(
                f"{file}: is {size / MB:,.0f} MB, and the limit for such a file is {max_bytes // MB} MB. "
                "Split it into several files, or move it out of the dataset."
            )
        return file.read_bytes()
    except OSError as error:
        raise UnreadableFileError(file, None, f"cannot be opened ({error.strerror}). Restore it.") from None


def read_text(file: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Returns the UTF-8 text of `file`, which may have a byte order mark and at most `max_bytes`."""
    try:
        return read_bytes(file, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnreadableFileError(file, line, "is not UTF-8 text. Save it as UTF-8.") from None


def read_prefix(file: Path, length: int = 4096) -> str:
    """Returns the first `length` characters of `file` for format detection, or none if it cannot be opened."""
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            return stream.read(length)
    except OSError:
        return ""


def read_lines(file: Path) -> list[tuple[int, str]]:
    """Returns the number and the text of each line of `file` that is neither empty nor a comment."""
    lines = enumerate(map(str.strip, read_text(file).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not line.startswith("# ") and line != "#"]


def read_json(file: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Returns the content of the JSON `file`. `object_hook` is passed to `json.loads`."""
    try:
        return json.loads(read_text(file, MAX_JSON_BYTES), object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        reason = f"is truncated, nested too deeply or not JSON ({error}). Export it again."
        raise UnreadableFileError(file, getattr(error, "lineno", None), reason) from None


def read_json_lines(file: Path) -> list[tuple[int, Any]]:
    """Returns the line number and the value of each entry of the JSON Lines `file`."""
    entries = []
    for line, text in enumerate(read_text(file, MAX_JSON_BYTES).split("\n"), 1):
        if not text.strip():
            continue
        try:
            entries.append((line, json.loads(text)))
        except (ValueError, RecursionError) as error:
            raise UnreadableFileError(file, line, f"is truncated or not JSON ({error}). Export it again.") from None
    return entries


def read_array(file: Path) -> Any:
    """Returns the array in the `.npy` `file`. Pickled objects are rejected."""
    import numpy as np  # Imported lazily, because listing a dataset's files needs no NumPy.

    try:
        return np.lib.format.read_array(io.BytesIO(read_bytes(file, MAX_ARRAY_BYTES)), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        reason = f"is truncated, or holds pickled Python objects, which are never loaded ({error}). Write it again."
        raise UnreadableFileError(file, None, reason) from None


class NumberedElement(Element):
    """An XML element with the number of the line on which it starts."""

    line: int


class _LineNumberTreeBuilder(TreeBuilder):
    def __init__(self, file: Path) -> None:
        super().__init__(element_factory=NumberedElement)
        self.file = file
        self.depth = 0
        self.reader = DefusedXMLParser(target=self)

    def start(self, tag: str, attrs: dict[str, str]) -> Any:
        element: Any = super().start(tag.rpartition("}")[2].lower(), attrs)
        element.line = self.reader.parser.CurrentLineNumber
        self.depth += 1
        if self.depth > MAX_XML_DEPTH:
            reason = f"is nested over {MAX_XML_DEPTH} levels deep. Export it again."
            raise UnreadableFileError(self.file, element.line, reason)
        return element

    def end(self, tag: str) -> Element:
        self.depth -= 1
        return super().end(tag.rpartition("}")[2].lower())


def read_xml(file: Path) -> Any:
    """Returns the root `NumberedElement` of `file`. Tags are in lower case and have no namespace."""
    reader = _LineNumberTreeBuilder(file).reader
    try:
        reader.feed(read_bytes(file, MAX_TEXT_BYTES).lstrip(b" \t\r\n"))
        return reader.close()
    except DefusedXmlException:
        reason = "declares XML entities, which are rejected. Remove its DOCTYPE."
        raise UnreadableFileError(file, None, reason) from None
    except (ParseError, ValueError, LookupError) as error:
        line = getattr(error, "position", [None])[0]
        raise UnreadableFileError(file, line, f"is truncated or not XML ({error}). Export it again.") from None


def read_yaml(file: Path) -> dict[str, Any]:
    """Returns the mapping in `file`, with keys in lower case. Scalars stay text, so `no` and `01` are valid classes."""
    try:
        content = YAML(typ="base").load(read_text(file, MAX_YAML_BYTES))
    except (YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        reason = f"is not valid YAML ({getattr(error, 'problem', 'nested too deeply')}). Correct it."
        raise UnreadableFileError(file, mark.line + 1 if mark else None, reason) from None
    return {str(key).lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def normalize_column_name(name: str) -> str:
    """Returns `name` in lower case and without separators, so that `File Name` and `file_name` are one column."""
    return "".join(split_words(name))


def read_csv(file: Path, is_first_row: Callable[[list[str]], bool]) -> NumberedRows | None:
    """Returns the numbered rows of `file`, from the first for which `is_first_row` is true.

    The delimiter is the one that gives such a row the most cells. Returns None if no delimiter gives such a row.
    """
    text = read_text(file)
    prefix = text[:MAX_HEADER_SEARCH_LENGTH]
    candidates = []
    for delimiter in ",;\t|":
        for line, row in islice(_iter_csv_rows(file, prefix, delimiter, strict=False), MAX_HEADER_SEARCH_ROWS):
            if is_first_row(row):
                candidates.append((len(row), line, delimiter))
    if not candidates:
        return None
    _, _, best_delimiter = min(candidates, key=lambda candidate: (-candidate[0], candidate[1]))
    first_line = min(line for _, line, delimiter in candidates if delimiter == best_delimiter)
    return ((line, row) for line, row in _iter_csv_rows(file, text, best_delimiter, strict=True) if line >= first_line)


def _iter_csv_rows(file: Path, text: str, delimiter: str, strict: bool) -> NumberedRows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        reason = f"is truncated or not CSV ({error}). Save it again."
        raise UnreadableFileError(file, reader.line_num, reason) from None
