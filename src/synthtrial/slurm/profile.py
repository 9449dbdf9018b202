"""Reads a Snakemake profile for Slurm, fills in a new one from the cluster, and converts one of release 0.2."""

import io
import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from getpass import getuser
from pathlib import Path
from typing import Any, Self

from ruamel.yaml import YAML, YAMLError

from synthtrial.core.errors import UserError
from synthtrial.slurm.commands import SlurmError, run_command
from synthtrial.slurm.partitions import Partition, query_partitions
from synthtrial.slurm.settings import EXECUTOR_NAME, SETTINGS_BY_RESOURCE, SiteSettings, get_profile_key

# The settings of Snakemake's own Slurm plug-in have this prefix. They have no effect on our executor.
STOCK_PREFIX = "slurm-"
# A resource value with other characters may be a Python expression, or name an environment variable.
PLAIN_TEXT = re.compile(r"[\w.,&|*+/:@\[\]-]+")


@dataclass(frozen=True)
class Profile:
    """A profile's `config.yaml`. Every scalar in `entries` is text, so the account `0123` is not a number."""

    path: Path
    entries: dict[str, Any]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Reads the profile at `path`, and raises `UserError` unless it is a YAML mapping."""
        try:
            entries = YAML(typ="base").load(path) or {}
        except YAMLError as error:
            raise UserError(f"{path} is not a Snakemake profile: {' '.join(str(error).split())}") from None
        if not isinstance(entries, dict):
            raise UserError(f"{path} is not a Snakemake profile: it must be a mapping of options to values.")
        return cls(path, entries)

    @property
    def default_resources(self) -> dict[str, str]:
        return {name: _strip_quotes(value) for name, value in _parse_pairs(self.entries.get("default-resources"))}

    @property
    def site(self) -> SiteSettings:
        """The executor's settings. Those that are not set are taken from the keys of release 0.2."""
        values = self._get_legacy_settings()
        for setting in fields(SiteSettings):
            if self.entries.get(get_profile_key(setting.name)):
                values[setting.name] = self.entries[get_profile_key(setting.name)]
        return SiteSettings(**values)

    def list_outdated_keys(self) -> list[str]:
        """Returns the keys that must change before the profile can run a study."""
        keys = [] if self.entries.get("executor") == EXECUTOR_NAME else ["executor"]
        keys += [f"default-resources.{name}" for name in self.default_resources if name in SETTINGS_BY_RESOURCE]
        return keys + [key for key in self.entries if key.startswith(STOCK_PREFIX)]

    def format_converted(self) -> str:
        """Returns the text of an equivalent profile for our executor. Keys that do not concern Slurm are retained."""
        lines = [f"executor: {EXECUTOR_NAME}"]
        lines += [_format_setting(name, value) for name, value in asdict(self.site).items() if value]

        yaml = YAML(typ="safe", pure=True)
        yaml.default_flow_style = False
        yaml.width = 4096
        other_entries = {
            key: value
            for key, value in (yaml.load(self.path) or {}).items()
            if key != "executor" and not key.startswith((STOCK_PREFIX, EXECUTOR_NAME))
        }
        default_resources = {
            name: value
            for name, value in _parse_pairs(other_entries.pop("default-resources", None))
            if name not in SETTINGS_BY_RESOURCE and (name, str(value)) != ("nodes", "1")
        }
        if default_resources:
            other_entries["default-resources"] = default_resources
        if isinstance(other_entries.get("set-resources"), dict):
            _quote_site_resources(other_entries["set-resources"], self.entries["set-resources"])

        stream = io.StringIO()
        if other_entries:
            yaml.dump(other_entries, stream)
        return "\n".join([*lines, stream.getvalue()])

    def find_line_number(self, key: str) -> int | None:
        """Returns the number of the line that sets `key`, or that would if it were not a comment."""
        lines = self.path.read_text(encoding="utf-8").splitlines()
        return next((number for number, line in enumerate(lines, 1) if line.lstrip(" #").startswith(f"{key}:")), None)

    def _get_legacy_settings(self) -> dict[str, str]:
        resources = self.default_resources
        values = {setting: resources[name] for name, setting in SETTINGS_BY_RESOURCE.items() if resources.get(name)}
        if self.entries.get("slurm-qos"):
            values["qos"] = self.entries["slurm-qos"]
        options = []
        if self.entries.get("slurm-reservation"):
            options.append(f"--reservation={self.entries['slurm-reservation']}")
        for flag in ("requeue", "no-requeue"):
            if str(self.entries.get(f"slurm-{flag}")).lower() in ("true", "yes", "on", "1"):
                options.append(f"--{flag}")
        if options:
            values["sbatch_options"] = shlex.join(options)
        return values


def fill_profile(template: str) -> tuple[str, str]:
    """Fills the profile `template` with this cluster's partitions and the user's default account.

    Returns:
        The profile's text, and a sentence that lists the values that were filled in.
    """
    try:
        partitions = [partition for partition in query_partitions().values() if partition.is_up and partition.nodes]
    except SlurmError as error:
        return template, f"Slurm could not be queried ({error}), so set the cluster's values yourself."
    gpu_partitions = [partition for partition in partitions if partition.gpu_types]
    cpu_partitions = [partition for partition in partitions if not partition.gpu_types]
    candidates = {
        "partition": _select_best_partition(cpu_partitions or partitions),
        "gpu_partition": _select_best_partition(gpu_partitions),
        "account": _query_default_account(),
    }
    values = {name: value for name, value in candidates.items() if value}

    text = template
    for name, value in values.items():
        example = re.search(rf'# {get_profile_key(name)}: "\w+"', text)
        assert example, f"The template has no example of {name}."
        text = text.replace(example[0], _format_setting(name, value))
    text += "\n".join(["", "# This cluster's partitions:", *map(_format_partition, partitions), ""])

    summary = f"It has {', '.join(f'{name}: {value}' for name, value in values.items())}."
    if not gpu_partitions:
        summary += " No partition has GPUs, so set `device: cpu` for your detectors."
    return text, summary


def _parse_pairs(resources: Mapping[str, Any] | Sequence[str] | None) -> list[tuple[str, Any]]:
    """Returns the names and values of `resources`, which a profile may write as a mapping or as `name=value` items."""
    if isinstance(resources, Mapping):
        return list(resources.items())
    items = [resources] if isinstance(resources, str) else resources or []
    return [item.partition("=")[::2] for item in items if item]


def _quote_site_resources(rule_resources: dict[str, Any], rule_texts: Mapping[str, Any]) -> None:
    """Quotes the site values in `set-resources`. Snakemake evaluates them as Python, in which `2024-123` is 1901."""
    for rule, resources in rule_resources.items():
        for name in resources.keys() & {*SETTINGS_BY_RESOURCE, "gpu_model"}:
            if PLAIN_TEXT.fullmatch(rule_texts[rule][name]):
                resources[name] = repr(rule_texts[rule][name])


def _strip_quotes(value: object) -> str:
    text = str(value)
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text


def _format_setting(name: str, value: str) -> str:
    return f"{get_profile_key(name)}: {json.dumps(value)}"


def _format_partition(partition: Partition) -> str:
    time_limit = f"{partition.max_minutes:g} min" if math.isfinite(partition.max_minutes) else "no time limit"
    line = f"#   {partition.name}: {time_limit}"
    if partition.gpu_types:
        line += f", GPUs: {', '.join(gpu_type or 'without a type' for gpu_type in partition.gpu_types)}"
    return line


def _select_best_partition(partitions: list[Partition]) -> str | None:
    """Returns the name of the default partition, or else of the largest one that allows jobs of an hour."""

    def rank_partition(partition: Partition) -> tuple[bool, bool, int, str]:
        return not partition.is_default, partition.max_minutes < 60, -len(partition.nodes), partition.name

    return min(partitions, key=rank_partition).name if partitions else None


def _query_default_account() -> str | None:
    with suppress(SlurmError):  # Not every cluster has accounting.
        output = run_command(
            "sacctmgr", "--noheader", "--parsable2", "show", "user", getuser(), "format=DefaultAccount"
        )
        return next(iter(output.split()), None)
    return None
