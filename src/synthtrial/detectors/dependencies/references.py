"""What one source file or command line refers to, before it is looked up on disk."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

WILDCARD = "\0"  # In a path or module pattern, text that is unknown until the program runs. No path contains it.


class Evidence(Enum):
    """How strongly the source shows that a path is an input."""

    READ = "the program opens it for reading"
    NAMED = "it is a string in the code, or a command-line argument"
    TOKEN = "it is a word in a config file, or in code that cannot be parsed"


class PathReference(NamedTuple):
    """A path pattern, with the `symbols` that receive it, such as `.config` for `--config` or `argv:2`."""

    pattern: str
    evidence: Evidence
    symbols: tuple[str, ...] = ()


class ModuleReference(NamedTuple):
    """A dotted module pattern. `level` is the number of leading dots of a relative import."""

    pattern: str
    level: int = 0


@dataclass
class References:
    """All references of one source."""

    modules: list[ModuleReference] = field(default_factory=list)
    paths: list[PathReference] = field(default_factory=list)
    search_paths: list[str] = field(default_factory=list)  # patterns added to `sys.path` or PYTHONPATH
    working_directories: list[str] = field(default_factory=list)
    written_paths: list[str] = field(default_factory=list)
    read_symbols: set[str] = field(default_factory=set)
    written_symbols: set[str] = field(default_factory=set)
    dynamic_suffixes: list[str] = field(default_factory=list)  # of code that it loads from an unknown path
