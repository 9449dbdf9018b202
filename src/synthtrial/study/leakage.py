"""Defines the study keys that accept data leakage."""

from typing import Any, Literal, get_args

from pydantic import field_validator

from synthtrial.core.errors import suggest_choice
from synthtrial.study.fields import Model

LeakKind = Literal["same_bytes", "shared_parent", "same_picture", "same_group", "overlap", "pasted"]
LEAK_KINDS: tuple[LeakKind, ...] = get_args(LeakKind)  # in descending order of severity


class Leakage(Model):
    """The data leakage between training, validation and test images that does not stop the study."""

    allow: Literal["all"] | list[LeakKind | tuple[str, str]] = []
    """`all`, or a list of leakage kinds and `[training file, evaluation file]` pairs. A path suffix names a file."""

    @field_validator(
        "allow", mode="before", json_schema_input_type=Literal["all"] | LeakKind | list[LeakKind | tuple[str, str]]
    )
    @classmethod
    def _validate_allow(cls, value: Any) -> Any:
        if value in ("all", ["all"]):
            return "all"
        entries = value if isinstance(value, list | tuple) else [value]
        for entry in entries:
            if isinstance(entry, str) and entry not in LEAK_KINDS:
                raise ValueError(
                    f"'{entry}' is not a kind of data leakage. {suggest_choice(entry, LEAK_KINDS)} "
                    "A pair of files has its own brackets: allow: [[train/a.jpg, test/b.jpg]]"
                )
            if not isinstance(entry, str) and not _is_file_pair(entry):
                raise ValueError(
                    f"{entry} is neither a kind of data leakage nor a pair [training file, evaluation file]"
                )
        return entries

    @property
    def kinds(self) -> set[LeakKind]:
        """The kinds of leakage that are accepted for all files."""
        return set(LEAK_KINDS) if self.allow == "all" else {entry for entry in self.allow if isinstance(entry, str)}

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The accepted (training file, evaluation file) pairs."""
        return [] if self.allow == "all" else [entry for entry in self.allow if isinstance(entry, tuple)]


def _is_file_pair(entry: object) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2 and all(isinstance(name, str) for name in entry)
