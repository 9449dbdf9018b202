"""Selects the class list that applies to each directory of YOLO label files."""

from collections import defaultdict
from pathlib import Path

from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.class_names import ClassNames, read_class_names
from synthtrial.datasets.io.file_parsers import UnreadableFileError
from synthtrial.datasets.io.naming import YAML_SUFFIXES, get_suffix
from synthtrial.datasets.io.scope import Scope, describe_unreadable_file


class ClassNameResolver:
    """Resolves class names by label directory, since batches under one path may number their classes differently."""

    def __init__(self, scope: Scope, configured_names: list[str] | None, findings: list[Finding]) -> None:
        """`configured_names`, the setting `names`, overrides the files of `scope`. Errors are added to `findings`."""
        self.configured_names = configured_names
        self.findings = findings
        self.unnamed = ClassNames()  # shared by all directories that have no class list
        self.yaml_files = [file for file in scope.list_files if get_suffix(file.name) in YAML_SUFFIXES]
        self.files_by_directory: dict[Path, list[Path]] = defaultdict(list)
        for file in scope.descriptions:
            self.files_by_directory[file.parent].append(file)
        self.fallback_files = scope.fallback_descriptions
        self.names_by_file: dict[Path, ClassNames | None] = {}
        self.names_by_directory: dict[Path, ClassNames] = {}

    def resolve_names(self, directory: Path) -> ClassNames:
        """Returns the class names for the label files in `directory`."""
        if directory not in self.names_by_directory:
            self.names_by_directory[directory] = self._find_names(directory)
        return self.names_by_directory[directory]

    def _find_names(self, directory: Path) -> ClassNames:
        nearby_files = []
        for ancestor in (directory, *directory.parents):
            nearby_files += self.files_by_directory.get(ancestor, [])
        if self.configured_names:
            class_lists = self._read_names(self.yaml_files + nearby_files, ignore_errors=True)
            names_by_id = {str(class_id): name for class_id, name in enumerate(self.configured_names)}
            return ClassNames("`names`", names_by_id, any(names.has_keypoints for names in class_lists))
        class_lists = (
            self._read_names(self.yaml_files) or self._read_names(nearby_files) or self._read_names(self.fallback_files)
        )
        if not class_lists:
            return self.unnamed
        first = class_lists[0]
        conflicting = [names.source for names in class_lists if names.has_conflict_with(first)]
        if conflicting:
            message = f"{first.source} and {conflicting[0]} name its class ids differently. Remove one, or set `names`."
            self.findings.append(Finding("error", "conflicting_names", directory, None, message))
        return max(class_lists, key=lambda names: (names.has_keypoints, len(names.by_id)))

    def _read_names(self, files: list[Path], ignore_errors: bool = False) -> list[ClassNames]:
        for file in files:
            if file in self.names_by_file:
                continue
            try:
                self.names_by_file[file] = read_class_names(file)
            except UnreadableFileError as error:
                self.names_by_file[file] = None
                if not ignore_errors:
                    self.findings.append(describe_unreadable_file(error))
        return list(filter(None, (self.names_by_file[file] for file in files)))
