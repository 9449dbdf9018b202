"""Finds the local files that a Python import may load."""

import ast
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from synthtrial.detectors.dependencies.conventions import read_source
from synthtrial.detectors.dependencies.references import WILDCARD

ListDirectory = Callable[[Path], Sequence[str]]


def find_module_files(name: str, root: Path, list_directory: ListDirectory) -> Iterator[Path]:
    """Yields the files below `root` that importing the dotted `name` runs, whose last parts may be attributes."""
    directory = root
    for part in name.split("."):
        names = list_directory(directory)
        if part == "*":  # `__all__` may name any submodule.
            if "__all__" in read_source(directory / "__init__.py"):
                yield from (directory / name for name in names if name.endswith(".py"))
            return
        if f"{part}.py" in names:
            yield directory / f"{part}.py"
        yield from (directory / name for name in names if name.endswith(".so") and name.startswith(f"{part}."))
        if part not in names:
            return
        directory = directory / part
        if "__init__.py" in list_directory(directory):
            yield directory / "__init__.py"


def match_module_files(pattern: str, root: Path, files: Sequence[Path]) -> Iterator[Path]:
    """Yields those of the `files` below `root` whose dotted name fits `pattern`, which has wildcards."""
    expression = re.compile(".*".join(map(re.escape, pattern.split(WILDCARD))))
    for file in files:
        name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if file.suffix == ".py" and expression.fullmatch(name):
            yield file


def find_editable_roots(program: str, working_directory: Path) -> Iterator[Path]:
    """Yields the source directories that `pip install -e` has linked into the environment of `program`."""
    executable = working_directory / Path(program).expanduser() if "/" in program else shutil.which(program)
    if not executable:
        return
    for directory in sorted(Path(executable).parent.parent.glob("lib/python*/site-packages")):
        for file in sorted(directory.glob("*.pth")):
            yield from (Path(line) for line in read_source(file).splitlines() if line.startswith("/"))
        for file in sorted(directory.glob("__editable__*_finder.py")):
            mapping = re.search(r"^MAPPING\b.*?= (\{.*\})$", read_source(file), re.MULTILINE)
            with suppress(SyntaxError, ValueError):
                yield from (Path(path).parent for path in ast.literal_eval(mapping[1] if mapping else "{}").values())
