"""The study keys of the built-in detector types."""

import pytest

from synthtrial.detectors import BUILT_IN_TYPES, DETECTOR_TYPES


@pytest.mark.parametrize("type_name", BUILT_IN_TYPES)
def test_every_key_has_a_description(type_name):
    fields = DETECTOR_TYPES[type_name].model_fields
    assert not [name for name, field in fields.items() if not field.description]
