"""The `command` detector type, which runs the user's own training program unmodified."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from synthtrial.design.model import Run
from synthtrial.detectors.dependencies.references import WILDCARD
from synthtrial.detectors.dependencies.resolver import find_code_paths
from synthtrial.detectors.kind import Evaluation, Json, Task, Trainer
from synthtrial.detectors.patterns import COMMAND_PLACEHOLDER
from synthtrial.study.detector import DetectorUsage
from synthtrial.study.fields import Count, UniqueList, UserPath

SHELL_OPERATOR = re.compile(r"&&?|\|\|?|;|<|[12]?>>?(&[12])?")


def _split_command_line(run: Any) -> Any:
    return shlex.split(run) if isinstance(run, str) else run


def _mask_placeholder(match: re.Match[str]) -> str:
    """Returns the pattern of a placeholder: any text for the seed, and a path that is no input for the others."""
    return WILDCARD if match[1] == "seed" else f"{os.devnull}/{match[1]}"


class Command(Trainer):
    """Your own program, which trains on one COCO dataset and writes its detections on another as COCO results."""

    outside_protocol: ClassVar = {"device", "folder", "code", "runtime", "complete", "outputs"}
    variant_settings: ClassVar = {"device", "folder"}

    type: Literal["command"]
    """The detector type."""
    run: Annotated[
        list[str], Field(min_length=1), BeforeValidator(_split_command_line, json_schema_input_type=list[str] | str)
    ]
    """The program and its arguments, with `{train}`, `{images}`, `{seed}` and `{out}`. It runs without a shell."""
    code: UniqueList[UserPath] | None = None
    """Additional files and directories whose changes trigger retraining, besides what `run` names, imports or reads."""
    outputs: UniqueList[UserPath] | None = None
    """Files and directories that the program writes, and that would otherwise be treated as its inputs."""
    folder: UserPath = Field(Path(), validate_default=True)
    """The program's working directory. Default: the directory of the study file."""
    runtime: Count = 120
    """The time limit to request for each cluster job, in minutes."""
    complete: bool = False
    """Confirms that the program processes every image: an absent image or class had no detections."""

    def find_errors(self, usage: DetectorUsage) -> Iterator[tuple[str, str]]:
        yield from super().find_errors(usage)
        required_names = {"train", "images", "out"}
        if "seed" in usage.varying:
            required_names.add("seed")
        for name in sorted(required_names - set(COMMAND_PLACEHOLDER.findall(" ".join(self.run)))):
            yield "run", f"the placeholder {{{name}}} is missing. Add it to the program's arguments"
        for word in filter(SHELL_OPERATOR.fullmatch, self.run):
            yield "run", f"it runs without a shell, so '{word}' would be an argument. Put the commands in a script"

    def sources(self, run: Run) -> Iterator[tuple[str, Path, bool]]:
        yield from (("code", path, True) for path in self.get_code_paths())
        if "/" in self.run[0]:
            yield "run", self.folder / Path(self.run[0]).expanduser(), True

    def get_code_paths(self) -> list[Path]:
        return self._code_paths

    @cached_property
    def _code_paths(self) -> list[Path]:
        """The declared paths and then their dependencies. They are resolved once each time the study is loaded."""
        words = [COMMAND_PLACEHOLDER.sub(_mask_placeholder, word) for word in self.run]
        return find_code_paths(words, self.folder, self.code or (), self.outputs or ())

    def estimate_minutes(self, train_image_count: int, predict_image_count: int, has_gpu: bool) -> float:
        return self.runtime

    def train_and_predict(self, task: Task) -> Any:
        from synthtrial.detectors.program import run_program

        return run_program(self.run, self.folder, self.get_code_paths(), task)

    def detections(self, evaluation: Evaluation) -> Any:
        return evaluation.read_stored_detections().drop_nulls("class")

    def validate_runs(self, evaluations: Sequence[Evaluation]) -> None:
        from synthtrial.detectors.predictions.program_output import validate_program_output

        validate_program_output(evaluations, self.complete)

    @classmethod
    def describe_methods(cls, name: str, spec: Json, records: list[list[Json]]) -> str:
        # Reports are shared, so they show only the last component of an absolute path.
        words = " ".join(Path(word).name if word.startswith(("/", "~")) else word for word in spec["run"])
        return f"The detector {name} was trained by the program “{words}”, which was given no test labels."
