"""Loads a YAML file as a `Study`, or raises an error that names the line, the key and the fix."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from synthtrial.core.errors import UserError, suggest_choice
from synthtrial.core.files import compute_digest
from synthtrial.study.fields import NestedKeyError
from synthtrial.study.model import ModelRegistry, Study
from synthtrial.study.validation import KeyPath, StudyError, find_study_errors

MAX_FILE_BYTES = 1_000_000
MAX_VALUE_COUNT = 200_000  # after YAML aliases are expanded
MAX_DEPTH = 12
MAX_REPORTED_PATH_COUNT = 10


@dataclass(frozen=True)
class StudyFile:
    """Holds a validated study and its YAML nodes, so that later errors can name a line."""

    path: Path
    directory: Path  # the base of the study's relative paths
    study: Study
    tree: Node
    overrides: dict[str, Any]
    settings_hash: str  # the result of `hash_settings`

    def raise_errors(self, errors: Iterable[StudyError]) -> None:
        """Raises a `UserError` that names the line and key of each of `errors`, unless there are none."""
        error_list = list(errors)
        if error_list:
            raise _build_user_error(self.path, self.tree, error_list)

    def require_paths(self, paths: Iterable[tuple[KeyPath, Path]]) -> None:
        """Raises a `UserError` if any of `paths`, each given with its key, does not exist."""
        errors = [
            (key, f"{path} does not exist. Paths are relative to the study file")
            for key, path in paths
            if not path.exists()
        ]
        self.raise_errors(errors[:MAX_REPORTED_PATH_COUNT])


class _ChildNode(NamedTuple):
    key: str
    line: int
    node: Node
    is_list_item: bool


def load_study(path: Path, registry: ModelRegistry, overrides: dict[str, Any], directory: Path) -> StudyFile:
    """Loads and validates the study file at `path`.

    `registry` holds the operations and detector types that it may use, `overrides` replace top-level keys, and
    `directory` is the base of its relative paths. An invalid file raises a `UserError`.
    """
    tree, content = _parse_yaml(path)
    if not isinstance(content, dict):
        raise UserError(f"{path}: a study file holds keys such as name and datasets. `synthtrial init` writes one.")
    content |= overrides
    try:
        study = Study.model_validate(content, context={"directory": directory, "registry": registry})
    except ValidationError as error:
        raise _build_user_error(path, tree, list(_translate_validation_error(error))) from None
    study_file = StudyFile(path, directory, study, tree, overrides, hash_settings(content))
    study_file.raise_errors(find_study_errors(study))
    return study_file


def read_keys(path: Path) -> dict[str, Any]:
    """Returns the top-level keys and values of the study file at `path`, without validating them."""
    _, content = _parse_yaml(path)
    return content if isinstance(content, dict) else {}


def hash_settings(keys: dict[str, Any]) -> str:
    """Returns a hash of a study's `keys` and their values, which comments and the file's location do not change."""
    return compute_digest(json.dumps(keys, default=str))


def _parse_yaml(path: Path) -> tuple[Node, Any]:
    """Returns the node tree and the content of the YAML file at `path`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than {MAX_FILE_BYTES:,} bytes, the limit for a study file.")
        text = path.read_bytes()
        tree = YAML(typ="safe", pure=True).compose(text)
        _check_size(path, tree)
        return tree, YAML(typ="safe", pure=True).load(text)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. `synthtrial init` writes a study file.") from None
    except RecursionError:
        raise UserError(f"{path} is nested more than {MAX_DEPTH} levels deep.") from None
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}:{mark.line + 1}" if mark else str(path)
        reason = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(
            f"{location}: not valid YAML: {reason}. "
            "Use plain spaces, not tabs or non-breaking ones, and put quotes around text that holds { } [ ] : # or *."
        ) from None


def _check_size(path: Path, tree: Node) -> None:
    stack = [(tree, 0)]
    value_count = 0
    while stack:
        node, depth = stack.pop()
        value_count += 1
        if depth > MAX_DEPTH or value_count > MAX_VALUE_COUNT:
            raise UserError(f"{path} exceeds the limit of {MAX_VALUE_COUNT:,} values or {MAX_DEPTH} levels.")
        stack += [(child.node, depth + 1) for child in _list_children(node)]


def _list_children(node: Node) -> list[_ChildNode]:
    if isinstance(node, MappingNode):
        return [_ChildNode(str(key.value), key.start_mark.line + 1, value, False) for key, value in node.value]
    if isinstance(node, SequenceNode):
        return [_ChildNode(str(index), item.start_mark.line + 1, item, True) for index, item in enumerate(node.value)]
    return []


def _translate_validation_error(error: ValidationError) -> Iterator[StudyError]:
    for detail in error.errors():
        key = detail["loc"]
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, NestedKeyError):
            for nested_key, message in cause.messages.items():
                yield key + nested_key, message
        elif detail["type"] == "missing":
            yield key, f"'{key[-1]}' is required" if isinstance(key[-1], str) else "this list is too short"
        elif detail["input"] is None:
            yield key, "has no value. Give one, or remove the key"
        elif detail["type"] == "literal_error":
            choices = detail["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            yield key, f"'{detail['input']}' is not a valid value. {suggest_choice(str(detail['input']), choices)}"
        elif detail["type"] in ("model_type", "dict_type"):
            yield key, "give a mapping here, as in {key: value}"
        else:
            yield key, str(cause or detail["msg"].replace("Input should", f"{str(detail['input'])[:60]} should"))


def _build_user_error(path: Path, tree: Node, errors: Sequence[StudyError]) -> UserError:
    lines = []
    for key, message in errors:
        sentence = message if message.endswith((".", "?")) else f"{message}."
        lines.append(f"{_format_location(path, tree, key)}: {sentence}")
    return UserError("\n".join(dict.fromkeys(lines)))


def _format_location(path: Path, tree: Node, key: KeyPath) -> str:
    """Returns `path:line: key.path` for `key`, or only `path` if the file has no component of `key`."""
    node = tree
    line = None
    key_text = ""
    for component in key:
        # Pydantic adds the names of union members to a key, so components that are not in the file are skipped.
        child = next((child for child in _list_children(node) if child.key == str(component)), None)
        if child:
            node = child.node
            line = child.line
            key_text += f"[{component}]" if child.is_list_item else f".{component}"
    return f"{path}:{line}: {key_text.lstrip('.')}" if line else str(path)
