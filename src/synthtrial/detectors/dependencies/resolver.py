"""Follows references from a command line to every local file that its program may read.

Where the source does not determine a reference, every file that fits it is a dependency: a needless training run is
better than a stale score.
"""

import os
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from synthtrial.core.files import list_files
from synthtrial.detectors.dependencies import conventions
from synthtrial.detectors.dependencies.conventions import CONFIG_WORD, OUTPUT_WORD, SOURCE_SUFFIXES, has_word
from synthtrial.detectors.dependencies.locator import FileLocator, normalize_path
from synthtrial.detectors.dependencies.modules import find_editable_roots
from synthtrial.detectors.dependencies.python_source import scan_python
from synthtrial.detectors.dependencies.references import WILDCARD, Evidence, PathReference, References
from synthtrial.detectors.dependencies.shell_source import scan_command, scan_shell, scan_text

NAMED_SUFFIXES = (".py", ".sh", ".r", ".jl", ".yaml", ".yml", ".toml")  # Their order in `run` is in stored keys.
CONFIG_DIRECTORY = re.compile(f"/{CONFIG_WORD.pattern}/")
# `{train}` and `{images}` hold a file of this name, and so may a dataset beside the script.
TASK_FILE_NAME = "annotations.json"


def find_code_paths(
    words: Sequence[str], working_directory: Path, declared: Sequence[Path], excluded: Sequence[Path]
) -> list[Path]:
    """Returns the `declared` paths, the scripts and configs among `words`, and then all that those depend on.

    The order, which is part of the run key, does not depend on where `working_directory` is. No file at or below an
    `excluded` path is added.
    """
    candidates = (
        working_directory / word.rpartition("=")[2] for word in words if word.lower().endswith(NAMED_SUFFIXES)
    )
    named = list(filter(os.path.isfile, candidates))
    resolver = DependencyResolver(working_directory, excluded)
    dependencies = resolver.resolve_command(words, [normalize_path(path) for path in [*declared, *named]])
    named = [path for path in named if not resolver.is_output(normalize_path(path))]
    paths = list(dict.fromkeys([*declared, *named]))
    covered = {file for path in paths for file in list_files(normalize_path(path))}
    return paths + [file for file in dependencies if file not in covered]


def scan_file(path: Path) -> References:
    """Returns the references of `path`, in the language that its suffix or its first line names."""
    references = References()
    suffix = path.suffix.lower()
    text = conventions.read_source(path) if suffix in (SOURCE_SUFFIXES | {"", ".json"}) - {".py"} else ""
    if suffix == ".py" or (not suffix and _has_python_shebang(path)):
        scan_python(path, references)
    elif suffix in conventions.SHELL_SUFFIXES or not suffix:
        scan_shell(text, references)
    elif not conventions.is_study_file(path):
        scan_text(text, suffix, references)
    return references


class DependencyResolver:
    """The state of one search: the sources found so far, and what they write."""

    def __init__(self, working_directory: Path, excluded: Sequence[Path]) -> None:
        self.working_directory = working_directory
        self.locator = FileLocator(working_directory)
        self.excluded = excluded
        self.sources: dict[Path, References] = {}
        self.resolved_sources: set[Path] = set()
        self.pending: deque[Path] = deque()
        self.read_symbols: set[str] = set()
        self.written_symbols: set[str] = set()
        self.written_paths: set[Path] = set()
        self.written_patterns: set[str] = set()

    def resolve_command(self, words: Sequence[str], declared: Sequence[Path]) -> list[Path]:
        """Returns all dependencies of `words` and of the `declared` paths."""
        command = References()
        scan_command(words, command)
        self.locator.arguments = [path.pattern for path in command.paths if WILDCARD not in path.pattern]
        for program in dict.fromkeys([words[0], *(word for word in words if re.search(r"python[\d.]*$", word))]):
            self.locator.installed_roots += find_editable_roots(program, self.working_directory)
        origin = self.working_directory / WILDCARD  # The command line acts as a source file in its directory.
        self.sources[origin] = command
        for path in declared:
            for file in self.locator.walk_files(path) if path.is_dir() else [path]:
                self._add_file(file, is_script=file == path)
        # A source may add a search path that an earlier one needs, so repeat until the search paths are stable.
        state = None
        while state != self._get_state():
            state = self._get_state()
            self.locator.find_module.cache_clear()
            self.locator.index_roots.cache_clear()
            self.pending = deque(self.sources)
            self._resolve_pending()
        return [file for file in self.sources if file != origin and not self.is_output(file)]

    def is_output(self, path: Path) -> bool:
        """Returns whether `path` is excluded, or is written by the program and is not a Python module."""
        is_excluded = any(path.is_relative_to(excluded) for excluded in self.excluded)
        return is_excluded or (path.suffix != ".py" and path in self.written_paths)

    def _get_state(self) -> tuple[int, ...]:
        counted = (self.locator.search_roots, self.locator.working_directories, self.read_symbols)
        return (*map(len, counted), self.locator.has_unknown_root)

    def _resolve_pending(self) -> None:
        """Resolves imports before paths, so that the program's writes are known when a path is classified."""
        imported: deque[Path] = deque()
        while self.pending or imported:
            if self.pending:
                source = self.pending.popleft()
                self._resolve_code(source, self.sources[source])
                imported.append(source)
            else:
                source = imported.popleft()
                for reference in dict.fromkeys(self.sources[source].paths):
                    self._resolve_path(source, reference)

    def _add_file(self, path: Path, is_script: bool = False) -> None:
        if conventions.is_installed(path) or self.is_output(path):
            return
        if is_script and (path.suffix == ".py" or (not path.suffix and _has_python_shebang(path))):
            self.locator.search_roots[path.parent] = None
            if path.is_symlink():
                self.locator.search_roots[path.resolve().parent] = None
        if path not in self.sources and path.is_file():
            self.sources[path] = scan_file(path)
            self.pending.append(path)

    def _resolve_code(self, source: Path, references: References) -> None:
        self.read_symbols |= references.read_symbols
        self.written_symbols |= references.written_symbols
        for pattern in references.working_directories:
            if pattern == WILDCARD:  # most often `cd "$(dirname "$0")"`
                self.locator.working_directories[source.parent] = None
            # Only the first pass follows `..`, which would otherwise climb one level in each pass.
            if ".." not in pattern or source not in self.resolved_sources:
                self.locator.working_directories |= dict.fromkeys(
                    filter(Path.is_dir, self.locator.locate_pattern(pattern, source))
                )
        for pattern in references.search_paths:
            if ".." in pattern and source in self.resolved_sources:
                continue
            is_known = WILDCARD not in pattern.rpartition("/")[2]
            directories = list(filter(Path.is_dir, self.locator.locate_pattern(pattern, source))) if is_known else []
            self.locator.search_roots |= dict.fromkeys(path for path in directories if path != path.parent)
            self.locator.has_unknown_root |= WILDCARD in pattern and not directories and source.suffix == ".py"
        self.resolved_sources.add(source)
        for pattern in references.written_paths:
            self._record_write(pattern, source)
        for module in dict.fromkeys(references.modules):
            for file in self.locator.resolve_module(source, module):
                self._add_file(file)
        for suffix in dict.fromkeys(references.dynamic_suffixes):
            for directory in dict.fromkeys([source.parent, *self.locator.get_project_roots()]):
                for file in self.locator.walk_files(directory):
                    if file.suffix.lower() == suffix:
                        self._add_file(file)

    def _record_write(self, pattern: str, source: Path) -> None:
        if pattern.startswith(WILDCARD):
            self.written_patterns.add(pattern)
        else:
            paths = self.locator.locate_pattern(pattern, source, is_write=True)
            # A write of an unknown name, such as `f"{name}.json"`, does not make a config in that directory an output.
            if re.fullmatch(f"{WILDCARD}+(\\.\\w+)?", pattern.rpartition("/")[2]):
                roots = self.locator.get_project_roots()
                paths = [path for path in paths if path.parent not in roots and not _is_config_file(path)]
            self.written_paths.update(paths)

    def _resolve_path(self, source: Path, reference: PathReference) -> None:
        pattern = reference.pattern
        if self.written_symbols.intersection(reference.symbols):
            self._record_write(pattern, source)
            return
        if pattern == f"{WILDCARD}/{TASK_FILE_NAME}":
            return
        if self.read_symbols.intersection(reference.symbols):
            reference = reference._replace(evidence=Evidence.READ)
        # Both directories are unknown, so the program may read a config from one and copy it to the other.
        is_input = reference.evidence is Evidence.READ or has_word(CONFIG_WORD, [pattern, *reference.symbols])
        if pattern in self.written_patterns and not is_input:
            return
        file_pattern = pattern.rpartition("/")[2]
        is_script = file_pattern != "__init__.py" and not file_pattern.startswith(WILDCARD)
        # With neither a known directory nor a known suffix, the text is more likely a message than a path.
        if pattern.startswith(WILDCARD) and pattern.endswith(WILDCARD) and not CONFIG_DIRECTORY.search(pattern):
            return
        for path in self.locator.locate_pattern(pattern, source):
            if path == source or (path in self.sources and not is_script):
                continue
            if not path.is_dir():
                if self._is_input(path, reference):
                    self._add_file(path, is_script)
            elif self._is_config_directory(path, reference):
                for file in self.locator.walk_files(path):
                    if self._is_input(file, PathReference(WILDCARD, Evidence.TOKEN)):
                        self._add_file(file)

    def _is_config_directory(self, path: Path, reference: PathReference) -> bool:
        is_named = has_word(CONFIG_WORD, [path.name]) or has_word(CONFIG_WORD, reference.symbols)
        is_reachable = self.locator.is_in_project(path.parent) or reference.pattern in self.locator.arguments
        return is_named and is_reachable and not reference.pattern.endswith(WILDCARD)

    def _is_input(self, path: Path, reference: PathReference) -> bool:
        """Returns whether the existing file `path`, which fits `reference`, is one that the program reads."""
        suffix = path.suffix.lower()
        is_local = path.is_relative_to(self.working_directory)
        is_system = str(path).startswith(conventions.SYSTEM_DIRECTORIES) or len(path.parts) <= 2
        if is_system and not self.locator.is_in_project(path):
            return False
        if path in self.written_paths or conventions.DOWNLOADED_WEIGHTS.fullmatch(path.name):
            return False
        directory_names = path.relative_to(self.working_directory).parts[:-1] if is_local else ()
        is_in_outputs = conventions.OUTPUT_DIRECTORIES.intersection(directory_names)
        if (
            is_in_outputs
            and suffix not in conventions.CODE_SUFFIXES
            and reference.pattern not in self.locator.arguments
        ):
            return False
        file_pattern = reference.pattern.rpartition("/")[2]
        is_exact = WILDCARD not in file_pattern
        if is_exact and reference.evidence is Evidence.READ:
            return True
        if conventions.is_study_file(path) or conventions.is_in_results(path):
            return False
        names = [path.stem, *reference.symbols]
        has_output_name = has_word(OUTPUT_WORD, names) and not has_word(CONFIG_WORD, names)
        if suffix in conventions.DOCUMENT_SUFFIXES or (has_output_name and suffix not in SOURCE_SUFFIXES):
            return False
        is_anchored = not reference.pattern.startswith(WILDCARD)
        is_in_subdirectory = path.parent not in self.locator.get_project_roots()
        if reference.evidence is Evidence.READ and is_anchored and is_in_subdirectory:
            return True
        if file_pattern == WILDCARD:
            is_in_directory = reference.evidence is Evidence.READ or bool(
                CONFIG_DIRECTORY.search(f"/{reference.pattern}")
            )
            is_config = suffix in conventions.CONFIG_SUFFIXES | {".json"}
            return is_config and (is_in_directory or reference.pattern == WILDCARD)
        if not is_exact and reference.pattern.startswith(WILDCARD):
            return suffix in SOURCE_SUFFIXES
        if suffix == ".json" or suffix in SOURCE_SUFFIXES | conventions.WEIGHTS_SUFFIXES:
            return True
        return is_exact and reference.evidence is Evidence.NAMED


def _is_config_file(path: Path) -> bool:
    return path.suffix.lower() in SOURCE_SUFFIXES or has_word(CONFIG_WORD, path.parts[-2:])


def _has_python_shebang(path: Path) -> bool:
    return bool(re.match(r"#!.*python", conventions.read_source(path)))
