"""Write what is generated from the code: the study file's schema, and the reference of keys and commands."""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from synthtrial.cli.arguments import build_parser
from synthtrial.study.schema import render_schema
from synthtrial.workflow.study_loading import VOCABULARY

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "<!-- Made by `make reference`. Edit the code, and not this file. -->"
WORDS = {"string": "text", "integer": "whole number", "boolean": "true or false", "array": "list", "object": "mapping"}


def _kind(field: dict[str, Any]) -> str:
    if "$ref" in field:
        name = field["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})"
    if "anyOf" in field:
        kinds = [_kind(each) for each in field["anyOf"] if each.get("type") != "null"]
        return "list, or one item" if kinds[0] == "list" and kinds[1:] else " or ".join(dict.fromkeys(kinds))
    if choices := field.get("enum") or ([field["const"]] if "const" in field else []):
        return ", ".join(f"`{each}`" for each in choices)
    return WORDS.get(field.get("type", ""), field.get("type", "any"))


def _table(model: dict[str, Any]) -> Iterator[str]:
    yield from (
        " ".join(model.get("description", "").split()),
        "",
        "| Key | Value | Default | Meaning |",
        "|---|---|---|---|",
    )
    for key, field in model["properties"].items():
        default = "" if field.get("default") in (None, [], {}) else f"`{json.dumps(field['default'])}`"
        cells = _kind(field), "required" if key in model.get("required", ()) else default, field.get("description", "")
        yield f"| `{key}` | " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"
    yield ""


def keys_text() -> str:
    schema = json.loads(render_schema(VOCABULARY))
    models, lines = (
        schema["$defs"],
        ["# Keys of the study file", "", NOTICE, "", "[The study file](study-file.md) shows how they go together.", ""],
    )
    groups = {
        title: [each["$ref"].rpartition("/")[2] for each in schema["properties"][key]["additionalProperties"]["anyOf"]]
        for key, title in (("datasets", "Dataset operations"), ("detectors", "Detectors"))
    }
    groups["Regimes, questions and the rest"] = [
        name for name in models if not any(name in each for each in groups.values())
    ]
    lines += ["## At the top", "", *_table(schema)]
    for title, names in groups.items():
        lines += [f"## {title}", "", *(line for name in names for line in (f"### {name}", "", *_table(models[name])))]
    return "\n".join(lines)


def commands_text() -> str:
    os.environ["COLUMNS"] = "110"
    (commands,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    lines = ["# Commands", "", NOTICE, ""]
    for about in commands._choices_actions:
        usage = commands.choices[about.dest].format_help().strip()
        lines += [
            f"## `synthtrial {about.dest}`",
            "",
            f"{about.help[0].upper()}{about.help[1:]}.",
            "",
            "```text",
            usage,
            "```",
            "",
        ]
    return "\n".join(lines)


def generated() -> dict[Path, str]:
    texts = {
        "config/study.schema.json": render_schema(VOCABULARY),
        "docs/keys.md": keys_text(),
        "docs/commands.md": commands_text(),
    }
    return {ROOT / name: text for name, text in texts.items()}


if __name__ == "__main__":
    for file, text in generated().items():
        file.write_text(text, encoding="utf-8")
