"""Lists the files that a dataset depends on. It runs at every parse of the workflow, so it imports no heavy library."""

import json
from contextlib import suppress
from pathlib import Path

from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file_stats, try_read_json, write_text
from synthtrial.datasets.io.layout import discover_scopes
from synthtrial.datasets.io.walk import ACCESSED_PATHS, record_access
from synthtrial.study.annotations import AnnotationOperation
from synthtrial.study.operation import Operation


def list_input_files(spec: Operation) -> list[Path]:
    """Returns every file whose change, creation or removal could change the dataset of `spec`. Some may not exist."""
    files: dict[Path, None] = {}
    for field, path in spec.get_paths():
        with suppress(UserError, OSError, ValueError):  # Reading the dataset reports these.
            if not record_access(path).is_dir():
                files[path] = None
            if isinstance(spec, AnnotationOperation) and field in ("read", "annotations"):
                files |= dict.fromkeys(file for scope in discover_scopes(path, spec) for file in scope.iter_files())
    return list(files)


def get_input_states(spec: Operation, cache_file: Path) -> str:
    """Returns `hash_file_stats` of the input files of `spec`.

    `cache_file` stores the paths that discovery accessed, and the input files last. Discovery runs again only if one
    of them has changed.
    """
    cached = try_read_json(cache_file)
    if cached and all(hash_file_stats(paths) == stats_hash for paths, stats_hash in cached["watched"]):
        return cached["watched"][-1][1]
    accessed_paths: dict[str, str] = {}
    token = ACCESSED_PATHS.set(accessed_paths)
    files = list(map(str, list_input_files(spec)))
    ACCESSED_PATHS.reset(token)
    files_hash = hash_file_stats(files)
    watched = [([path], stats_hash) for path, stats_hash in accessed_paths.items()]
    watched.append((files, files_hash))
    write_text(cache_file, json.dumps({"watched": watched}))
    return files_hash
