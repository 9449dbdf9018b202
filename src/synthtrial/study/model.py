"""Defines the top-level model of the study file."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, PlainValidator, ValidationInfo

from synthtrial.core.errors import suggest_choice
from synthtrial.study.conditions import Condition
from synthtrial.study.detector import Detector
from synthtrial.study.edge import Edge
from synthtrial.study.experiments import Ablate, Diagnose, Experiment, Worth
from synthtrial.study.fields import Model, Name, NestedKeyError, Reference, Seed, UniqueList
from synthtrial.study.leakage import Leakage
from synthtrial.study.operation import Operation
from synthtrial.study.regimes import Regime

TRAINING_EVAL_SET = "own"  # the evaluation set that holds a regime's training labels
DEFAULT_MARGIN = 0.02
ALL_CLASSES = "all"  # the class name of the mean over classes


class ModelRegistry(NamedTuple):
    """Holds the models that a study file may use, by their key or type. The layers that implement them provide it."""

    operations: Mapping[str, type[Operation]]
    detectors: Mapping[str, type[Detector]]


def _validate_operation(value: Any, info: ValidationInfo) -> Operation:
    operations = (info.context or {})["registry"].operations
    if not isinstance(value, dict) or not value:
        raise ValueError("give an operation, for example {read: data/real}")
    operation_keys = [key for key in value if key in operations]
    if not operation_keys:
        setting_names = {name for operation in operations.values() for name in operation.model_fields}
        unknown_key = next((str(key) for key in value if key not in setting_names), None)
        if unknown_key is None:
            raise ValueError(f"no operation is given. Add one of: {', '.join(operations)}")
        raise NestedKeyError({(unknown_key,): f"unknown operation. {suggest_choice(unknown_key, operations)}"})
    # One operation's key may be a setting of another.
    candidates = [key for key in operation_keys if set(operation_keys) <= set(operations[key].model_fields)]
    if len(candidates) != 1:
        raise ValueError(
            f"a dataset has one operation, and this has {' and '.join(operation_keys)}. Define two datasets"
        )
    return operations[candidates[0]].model_validate(value, context=info.context)


def _validate_detector(value: Any, info: ValidationInfo) -> Detector:
    detector_types = (info.context or {})["registry"].detectors
    if not isinstance(value, dict) or "type" not in value:
        raise ValueError(f"give a type, one of: {', '.join(detector_types)}")
    type_name = str(value["type"])
    if type_name not in detector_types:
        raise NestedKeyError({("type",): f"unknown type. {suggest_choice(type_name, detector_types)}"})
    return detector_types[value["type"]].model_validate(value, context=info.context)


AnyOperation = Annotated[Operation, PlainValidator(_validate_operation)]
AnyDetector = Annotated[Detector, PlainValidator(_validate_detector)]
AnyRegime = Annotated[Regime, BeforeValidator(lambda value: {} if value is None else value)]


class Study(Model):
    """A study compares training data for object detectors. Its paths are relative to the study file."""

    name: Name
    """The study's name. Results are written to `results/<name>`."""
    classes: UniqueList[Annotated[str, Field(min_length=1)]]
    """The object classes. Every class in the data must be one of these, or be mapped to one by a `class_map`."""
    seeds: UniqueList[Seed] = [0, 1, 2]
    """The random seeds. Each regime is trained once for each seed and detector."""
    datasets: Annotated[dict[Name, AnyOperation], Field(min_length=1)]
    """The datasets, by name. Each is defined by one operation."""
    detectors: Annotated[dict[Name, AnyDetector], Field(min_length=1)]
    """The detectors, by name. Each has a `type`."""
    regimes: dict[Name, AnyRegime] = {}
    """The training data configurations to compare, by name. Optional if the study has an experiment such as `worth`."""
    test: UniqueList[Reference]
    """The datasets that every run is evaluated on. The first is the primary test set."""
    validation: Reference | None = None
    """The validation set. It is required only by `checkpoint: best`, or by a condition that includes it."""
    baseline: str | None = None
    """The regime that every other regime is compared with."""
    contrasts: list[tuple[str, str]] = []
    """Additional comparisons, as `[regime, baseline]` pairs."""
    margin: Annotated[float, Field(gt=0, lt=1)] = DEFAULT_MARGIN
    """The equivalence margin: a confidence interval that lies within ±`margin` gives the verdict `no_effect`."""
    effect: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The effect size of interest, in mAP50. The power analysis estimates the seeds and test images that detect it."""
    worth: Worth | None = None
    """An experiment that estimates the real-image equivalent of a synthetic dataset."""
    ablate: Ablate | None = None
    """An experiment that measures which subsets of a synthetic dataset help."""
    diagnose: Diagnose | None = None
    """An experiment that attributes the sim-to-real domain gap to factors."""
    supervision: list[tuple[Reference, Reference]] = []
    """`[dataset, reference]` pairs that label the same images. The audit evaluates the first against the second."""
    runs_per_gpu: Annotated[int, Field(ge=1, le=8)] = 1
    """The number of training runs that share a GPU. It changes no result."""
    leakage: Leakage = Leakage()
    """The data leakage that the study accepts."""
    conditions: dict[Name, Condition] = {}
    """Subsets of the test images, by name, that are also evaluated separately."""
    edge: Edge | None = None
    """The runs to export to ONNX."""

    @property
    def experiments(self) -> dict[str, Experiment]:
        """The study's experiments, by their key."""
        return {name: value for name, value in self if isinstance(value, Experiment)}

    @property
    def all_datasets(self) -> dict[str, Operation]:
        """The declared datasets, followed by those that the experiments add."""
        datasets = dict(self.datasets)
        for experiment in self.experiments.values():
            datasets |= experiment.get_datasets(self.detectors)
        return datasets

    def get_regime_detectors(self, regime: str) -> list[str]:
        """Returns the names of the detectors that run in `regime`.

        By default, a regime without training data gets only the detectors that need no training.
        """
        spec = self.regimes[regime]
        if spec.detectors:
            return spec.detectors
        return [name for name, detector in self.detectors.items() if spec.all_stages or not detector.trains]

    def get_regime_seeds(self, regime: str) -> list[int]:
        """Returns the seeds of `regime`, which default to the study's."""
        return self.regimes[regime].seeds or self.seeds
