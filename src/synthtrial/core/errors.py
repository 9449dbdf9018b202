"""The exceptions that reach users as a message instead of a traceback, and helpers for their messages."""

import errno
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path


class UserError(Exception):
    """An error in a user's files. The message names the file, the key or line, and the fix."""


class CorruptFileError(UserError):
    """A file that synthtrial wrote is missing or corrupt. Running the study rebuilds it."""

    @classmethod
    def from_checksum_mismatch(cls, path: Path) -> "CorruptFileError":
        return cls(f"{path} is corrupt: it does not match its checksum. Run the study to rebuild it.")


def describe_error(error: Exception) -> str:
    """Returns the message that a user is shown for any exception `error`."""
    if isinstance(error, OSError) and (error.errno in (errno.ENOSPC, errno.EDQUOT) or "os error 28" in str(error)):
        return "The disk is full, or the quota is exceeded. Free some space and run again: finished work is retained."
    if isinstance(error, ImportError) and (error.name == "cv2" or "cv2" in Path(error.path or "").parts):
        # OpenCV's distributions overwrite each other's `cv2`, and some need the libraries of a display.
        return (
            f"OpenCV cannot be imported ({error}). Run: pip uninstall -y opencv-python opencv-contrib-python && pip "
            "install --force-reinstall --no-deps opencv-python-headless"
        )
    return str(error) if isinstance(error, UserError | OSError) else f"{type(error).__name__}: {error}"


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the one of `choices` most similar to `word`, or lists them if none is."""
    choices_by_key = {choice.casefold(): choice for choice in choices}
    if not choices_by_key:
        return "There are none to choose from."
    matches = get_close_matches(word.casefold(), choices_by_key, n=1)
    if matches:
        return f"Did you mean '{choices_by_key[matches[0]]}'?"
    return f"Choose from: {format_list(choices_by_key.values(), max_count=20)}."


def format_quantity(count: int, singular: str, plural: str | None = None) -> str:
    """Returns `count` with the noun `singular` or `plural`. The default plural adds an s."""
    noun = singular if count == 1 else plural or f"{singular}s"
    return f"{count:,} {noun}"


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    """Returns the first `max_count` of `items` and the number of others, as in `a, b, c and 4 more`."""
    names = [str(item) for item in items]
    text = ", ".join(names[:max_count])
    return f"{text} and {len(names) - max_count} more" if len(names) > max_count else text


def join_with_and(items: Sequence[object]) -> str:
    """Returns all `items`, as in `a, b and c`."""
    names = [str(item) for item in items]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
