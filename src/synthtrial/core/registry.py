"""A mapping from names to objects that are imported on first access."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any


class Registry(Mapping[str, Any]):
    """Maps the keys of `import_paths` to objects. An import path is `package.module:Name`, as in an entry point."""

    def __init__(self, import_paths: Mapping[str, str]) -> None:
        self.import_paths = import_paths

    def __getitem__(self, name: str) -> Any:
        return resolve_name(self.import_paths[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.import_paths)

    def __len__(self) -> int:
        return len(self.import_paths)
