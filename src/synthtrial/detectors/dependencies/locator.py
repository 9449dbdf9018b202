"""Looks up path and module patterns in a program's working directories and module search paths."""

import fnmatch
import glob
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from synthtrial.detectors.dependencies import conventions
from synthtrial.detectors.dependencies.modules import find_module_files, match_module_files
from synthtrial.detectors.dependencies.references import WILDCARD, ModuleReference

MAX_PATH_LENGTH = 1024


class FileLocator:
    """The directories that a program is known to search so far. It caches their listings."""

    def __init__(self, working_directory: Path) -> None:
        self.working_directory = working_directory
        self.working_directories = {working_directory: None}
        self.search_roots: dict[Path, None] = {}
        self.fallback_roots = dict.fromkeys([working_directory, working_directory / "src"])
        inherited_paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        self.installed_roots = [normalize_path(working_directory / path) for path in inherited_paths]
        self.has_unknown_root = False
        self.arguments: list[str] = []
        self.list_directory = cache(_list_directory)
        self.walk_files = cache(lambda directory: list(conventions.walk_files(directory)))
        self.find_module = cache(self._find_module)
        self.index_roots = cache(self._index_roots)

    def get_project_roots(self) -> list[Path]:
        """Returns the directories that hold the user's own code, to which wildcards are confined."""
        return list(dict.fromkeys([self.working_directory, *self.search_roots]))

    def is_in_project(self, path: Path) -> bool:
        """Returns whether `path` is at or below one of the project's roots."""
        return any(f"{path}/".startswith(f"{root}/") for root in self.get_project_roots())

    def resolve_module(self, source: Path, module: ModuleReference) -> Iterable[Path]:
        """Returns the files that importing `module` in the file `source` may run."""
        roots = list(source.parents[module.level - 1 : module.level]) if module.level else None
        if WILDCARD in module.pattern:
            package = module.pattern.partition(WILDCARD)[0].rpartition(".")[0]
            files = list(self.resolve_module(source, ModuleReference(package, module.level))) if package else []
            other_roots = [*self.working_directories, *self.fallback_roots, *self.installed_roots] if package else []
            for root in roots or dict.fromkeys([*self.get_project_roots(), *other_roots]):
                files += match_module_files(module.pattern, root, self.walk_files(root.joinpath(*package.split("."))))
            return files
        if roots:
            return [roots[0] / "__init__.py", *find_module_files(module.pattern, roots[0], self.list_directory)]
        return self.find_module(module.pattern)

    def locate_pattern(self, pattern: str, source: Path, is_write: bool = False) -> list[Path]:
        """Returns the existing paths that `pattern` in `source` may mean."""
        if not pattern or pattern == WILDCARD or len(pattern) > MAX_PATH_LENGTH or "\n" in pattern:
            return []
        bases = [*self.working_directories, *([] if is_write else [source.parent])]
        if pattern.startswith(f"{WILDCARD}/"):
            pattern = pattern[2:]
            is_nested = source.parent != self.working_directory and not pattern.startswith("..")
            bases += [source.parent.parent] if is_nested else []
            bases += self.get_project_roots()
        elif pattern.startswith(("/", "~/")):
            pattern = os.path.expanduser(pattern) if WILDCARD not in pattern else pattern  # noqa: PTH111
            bases = [Path("/")]
        if WILDCARD not in pattern:
            candidates = dict.fromkeys(os.path.normpath(f"{base}/{pattern}").replace("//", "/") for base in bases)
            return [Path(candidate) for candidate in candidates if os.path.lexists(candidate)]
        paths = list(dict.fromkeys(bases))
        for part in filter(None, pattern.split("/")):
            paths = [child for path in paths for child in self._match_children(path, part)]
        return list(dict.fromkeys(paths))

    def _find_module(self, name: str) -> list[Path]:
        if name.partition(".")[0] in ("", "synthtrial"):
            return []
        fallback_roots = [*self.working_directories, *self.fallback_roots, *self.installed_roots]
        possible_roots = self.index_roots().get(name.partition(".")[0], {}) if self.has_unknown_root else {}
        for roots in (self.search_roots, fallback_roots, possible_roots):
            files = [file for root in roots for file in find_module_files(name, root, self.list_directory)]
            if files:
                return files
        return []

    def _index_roots(self) -> dict[str, dict[Path, None]]:
        """Returns, by top-level module name, the directories that an unknown addition to `sys.path` may be."""
        arguments = [normalize_path(self.working_directory / argument) for argument in self.arguments]
        directories = [path for path in arguments if self.list_directory(path) and path != path.parent]
        roots: dict[str, dict[Path, None]] = defaultdict(dict)
        for directory in dict.fromkeys([*self.get_project_roots(), *directories]):
            for file in self.walk_files(directory):
                if file.suffix == ".py" and "__init__.py" not in self.list_directory(file.parent):
                    roots[file.stem][file.parent] = None
                if file.suffix == ".py" and "__init__.py" not in self.list_directory(file.parent.parent):
                    roots[file.parent.name][file.parent.parent] = None
        return roots

    def _match_children(self, directory: Path, part: str) -> list[Path]:
        if part in (".", ".."):
            return [directory if part == "." else directory.parent]
        if WILDCARD not in part:
            return [directory / part] if os.path.lexists(f"{directory}/{part}") else []
        if not self.is_in_project(directory):
            return []
        names = fnmatch.filter(self.list_directory(directory), glob.escape(part).replace(WILDCARD, "*"))
        return [directory / name for name in names if name[0] != "."]


def _list_directory(directory: Path) -> list[str]:
    try:
        return sorted(os.listdir(directory))  # noqa: PTH208  # A Path for each name would take longer than the call.
    except (OSError, ValueError):
        return []


def normalize_path(path: Path) -> Path:
    """Returns `path` without `..`, and with its links unresolved."""
    return Path(os.path.normpath(path))
