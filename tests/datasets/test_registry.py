"""The registry of dataset operations."""

import subprocess
import sys
from pkgutil import resolve_name
from typing import get_type_hints

import pytest

from synthtrial.datasets.operations import OPERATION_REGISTRY, OPERATIONS, load_builder


@pytest.mark.parametrize("key", OPERATION_REGISTRY)
def test_an_entry_names_the_model_of_its_key_and_a_builder_for_that_model(key):
    model = resolve_name(f"synthtrial.{OPERATION_REGISTRY[key].settings_model}")
    assert model.get_key() == key
    assert get_type_hints(load_builder(key))["spec"] is model


def test_a_study_file_cannot_name_internal_operations():
    assert set(OPERATION_REGISTRY) - set(OPERATIONS) == {"fold", "diagnosis"}


def test_loading_the_settings_models_imports_no_heavy_library():
    code = (
        "import sys; from synthtrial.datasets.operations import OPERATIONS; list(OPERATIONS.values()); "
        "print(*{'polars', 'numpy', 'PIL', 'cv2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
