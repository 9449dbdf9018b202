"""Reports the license and the source of a dataset."""

import re
from collections.abc import Iterator
from pathlib import Path

from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.file_parsers import read_prefix
from synthtrial.datasets.io.naming import CLASS_LIST, get_dataset_root
from synthtrial.datasets.io.scope import Scope
from synthtrial.study.reading import Read

HEADER_SIZE = 65536  # bytes that are searched at the start of each file
PROVENANCE_PATTERNS = {
    "licence": re.compile(r"(?im)^[\s*#-]*licen[cs]e\**[ \t]*:[ \t]*(\S.*)"),
    "source": re.compile(
        r"(?im)^[\s*#-]*(?:source|url|repository|homepage)\**[ \t]*:[ \t]*(\S.*)|(https://universe\.roboflow\.com/\S+)"
    ),
}
PROVENANCE_FILE_PREFIXES = {"licence": ("license", "licence", "copying"), "source": ("source", "citation")}


def describe_provenance(spec: Read, scope: Scope) -> Iterator[Finding]:
    """Yields a note with the license and one with the source, from `spec` or the files of `scope`, or their absence."""
    files = [file for file in scope.descriptions if not CLASS_LIST.fullmatch(file.name.lower())]
    for key, configured_text in (("licence", spec.licence), ("source", spec.source)):
        statement = (None, configured_text) if configured_text else _find_statement(key, files)
        if statement:
            file, text = statement
            yield Finding("note", key, file, None, f"{key}: {text.strip():.300}")
        else:
            message = f"states no {key}. Record it with `{key}`."
            yield Finding("note", f"no_{key}", get_dataset_root(scope.root), None, message)


def _find_statement(key: str, files: list[Path]) -> tuple[Path, str] | None:
    """Returns the first of `files` that states `key`, with the text, or else the first that is named after `key`."""
    for file in files:
        match = PROVENANCE_PATTERNS[key].search(read_prefix(file, HEADER_SIZE))
        if match:
            return file, match[1] or match[2]
    for file in files:
        if file.name.lower().startswith(PROVENANCE_FILE_PREFIXES[key]):
            return file, "see this file"
    return None
