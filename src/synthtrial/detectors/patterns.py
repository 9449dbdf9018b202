"""Placeholders in the paths and command lines of the study file, which are filled for each run."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import Formatter

from pydantic import AfterValidator

COMMAND_PLACEHOLDER = re.compile(r"\{(train|images|seed|out)\}")


def build_pattern_validator(*allowed_names: str) -> AfterValidator:
    """Returns a validator that rejects a path with a placeholder other than `allowed_names`."""

    def validate_pattern(pattern: Path) -> Path:
        for _, name, _, _ in Formatter().parse(str(pattern)):
            if name is not None and name not in allowed_names:
                choices = ", ".join(f"{{{allowed_name}}}" for allowed_name in allowed_names)
                raise ValueError(f"the placeholder {{{name}}} is unknown here. Use {choices}")
        return pattern

    return AfterValidator(validate_pattern)


def find_missing_placeholders(key: str, pattern: Path, required_names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields the setting `key` and an error message for each of `required_names` that `pattern` lacks.

    One file for several seeds would look like seeds without any variance.
    """
    for name in sorted(required_names):
        if f"{{{name}" not in str(pattern):
            yield key, f"there is more than one {name}, so the path needs {{{name}}}"
