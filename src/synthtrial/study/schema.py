"""Renders the study file's JSON Schema. `make reference` writes it to config/study.schema.json."""

import json
from functools import reduce
from operator import or_
from typing import Any

from pydantic import Field, create_model

from synthtrial.study.fields import Name
from synthtrial.study.model import ModelRegistry, Study


def render_schema(registry: ModelRegistry) -> str:
    """Returns the JSON Schema, as text, of a study that may use the operations and detectors in `registry`."""
    fields: dict[str, Any] = {}
    for key, models in (("datasets", registry.operations), ("detectors", registry.detectors)):
        model_union = reduce(or_, models.values())
        field = Field(min_length=1, description=Study.model_fields[key].description)
        fields[key] = (dict[Name, model_union], field)  # type: ignore[valid-type]
    schema = create_model("Study", __base__=Study, __doc__=Study.__doc__, **fields).model_json_schema()
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema, indent=1) + "\n"
