"""The registry of dataset operations. To add an operation, write one module and add one entry here.

Entries hold import paths, and not objects, so that parsing a study imports no builder and no heavy library.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from synthtrial.core.registry import Registry

if TYPE_CHECKING:
    from synthtrial.datasets.context import Context
    from synthtrial.datasets.dataset import Dataset


class OperationEntry(NamedTuple):
    """The parts of one operation, each as a `module:name` path below the package `synthtrial`."""

    settings_model: str  # a subclass of `Operation`, whose first field is the operation's key
    builder: str  # a function `(spec, context) -> Dataset`
    is_internal: bool = False  # Only the design creates this operation, and a study file cannot name it.


OPERATION_REGISTRY = {
    "read": OperationEntry("study.reading:Read", "datasets.operations.read:build_dataset"),
    "simulate": OperationEntry("study.simulation:Simulate", "datasets.operations.simulate:build_dataset"),
    "merge": OperationEntry("study.selections:Merge", "datasets.operations.merge:build_dataset"),
    "split": OperationEntry("study.splitting:Split", "datasets.operations.split:build_dataset"),
    "sample": OperationEntry("study.selections:Sample", "datasets.operations.sample:build_dataset"),
    "relabel": OperationEntry("study.reading:Relabel", "datasets.operations.relabel:build_dataset"),
    "template": OperationEntry("study.selections:Template", "datasets.operations.template:build_dataset"),
    "largest": OperationEntry("study.selections:Largest", "datasets.operations.largest:build_dataset"),
    "permute": OperationEntry("study.selections:Permute", "datasets.operations.permute:build_dataset"),
    "replace_background": OperationEntry(
        "study.derivations:ReplaceBackground", "datasets.operations.replace_background:build_dataset"
    ),
    "transform": OperationEntry("study.derivations:Transform", "datasets.operations.transform:build_dataset"),
    "add_hands": OperationEntry("study.derivations:AddHands", "datasets.operations.add_hands:build_dataset"),
    "repair": OperationEntry("study.repairs:Repair", "datasets.operations.repair:build_dataset"),
    "fold": OperationEntry("study.splitting:Fold", "datasets.operations.fold:build_dataset", is_internal=True),
    "diagnosis": OperationEntry(
        "study.repairs:Diagnosis", "datasets.operations.diagnosis:build_dataset", is_internal=True
    ),
}

# The settings model of each operation that a study file may use.
OPERATIONS = Registry(
    {key: f"synthtrial.{entry.settings_model}" for key, entry in OPERATION_REGISTRY.items() if not entry.is_internal}
)


def load_builder(key: str) -> "Callable[[Any, Context], Dataset]":
    """Imports and returns the builder of the operation `key`."""
    return resolve_name(f"synthtrial.{OPERATION_REGISTRY[key].builder}")
