"""Writes into a directory that belongs to the user."""

from contextlib import suppress
from pathlib import Path

from synthtrial.core.errors import UserError


class OutputDirectory:
    """Creates files below `root` without replacing any, and can remove exactly what it has created."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.created_files: list[Path] = []
        self.created_directories: list[Path] = []

    def write_bytes(self, relative_path: str | Path, content: bytes) -> None:
        """Creates the file `relative_path` with `content`. Raises a UserError if it exists."""
        path = self.root / relative_path
        self._create_directory(path.parent)
        try:
            with path.open("xb") as stream:
                self.created_files.append(path)
                stream.write(content)
        except FileExistsError:
            raise UserError(
                f"{path} appeared during the export, and is not replaced. Choose a new directory."
            ) from None

    def write_text(self, relative_path: str | Path, text: str) -> None:
        """Creates the file `relative_path` with `text` in UTF-8."""
        self.write_bytes(relative_path, text.encode())

    def remove_created_paths(self) -> None:
        """Removes the files that this object has created, and its directories that are then empty."""
        for path in self.created_files:
            path.unlink(missing_ok=True)
        for directory in reversed(self.created_directories):
            with suppress(OSError):  # It holds a file that another program wrote.
                directory.rmdir()

    def _create_directory(self, directory: Path) -> None:
        if not directory.is_dir():
            self._create_directory(directory.parent)
            directory.mkdir()
            self.created_directories.append(directory)
