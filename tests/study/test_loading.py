"""Tests loading and validating study files, and their JSON Schema."""

import json

import jsonschema
import pytest
from builders import ROOT
from ruamel.yaml import YAML

from synthtrial.core.errors import UserError
from synthtrial.study.loading import MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUE_COUNT
from synthtrial.study.schema import render_schema
from synthtrial.workflow.study_loading import MODEL_REGISTRY, open_study

STUDY = """\
name: trial
classes: [a, b]
datasets:
  real: {read: data/real}
  splits: {split: real}
  extra: {read: data/extra}
detectors:
  yolo: {type: ultralytics, steps: 10}
regimes:
  base: {train: splits.train}
  mixed: {train: [splits.train, extra]}
test: [splits.test]
baseline: base
"""
YOLO_SETTINGS = "type: ultralytics, steps: 10"
SHIPPED_STUDIES = sorted((ROOT / "config").glob("*.yaml"))


def load_design(directory, content):
    path = directory / "study.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return open_study(path).design


@pytest.fixture(scope="module")
def schema():
    return json.loads(render_schema(MODEL_REGISTRY))


@pytest.mark.parametrize(
    ("old", "new", "expected_location", "expected_fragment"),
    [
        ("baseline:", "basline:", ":13: basline", "'baseline'"),
        ("steps: 10", "stpes: 10", ":8: detectors.yolo.stpes", "'steps'"),
        ("type: ultralytics", "type: ultralytic", ":8: detectors.yolo.type", "'ultralytics'"),
        ("{read: data/extra}", "{raed: data/extra}", ":6: datasets.extra.raed", "'read'"),
        ("{read: data/extra}", "{read: x, largest: real}", ":6: datasets.extra", "largest"),
        ("{read: data/extra}", "{sample: real}", ":6: datasets.extra", "per_stratum"),
        ("{read: data/extra}", "{template: real, box: [320, 320, 40, 40]}", ":6: datasets.extra.box", "320"),
        ("train, extra]", "train, extras]", ":11: regimes.mixed.train", "'extra'"),
        ("[splits.test]", "[splits.tset]", ":12: test[0]", "'test'"),
        ("[splits.test]", "[splits.]", ":12: test[0]", "splits.train"),
        ("[splits.test]", "[extra@1]", ":12: test[0]", "'extra@1'"),
        ("[splits.test]", "['extra|[]']", ":12: test[0]", "'extra|[]'"),
        ("baseline: base", "baseline: bsae", ":13: baseline", "'base'"),
        ("{read: data/real}", "{largest: splits}", ":4: datasets.real", "real -> splits -> real"),
        ("steps: 10", "steps: 10, epochs: 3", ":8: detectors.yolo.steps", "epochs"),
        ("steps: 10", "steps: 0", ":8: detectors.yolo.steps", "0"),
        ("steps: 10", "steps: true", ":8: detectors.yolo.steps", "true"),
        ("steps: 10", "steps: 10, nbs: 64", ":8: detectors.yolo.nbs", ""),
        ("steps: 10", "device: cdua", ":8: detectors.yolo.device", "'cuda'"),
        ("steps: 10", "checkpoint: best", ":8: detectors.yolo.checkpoint", "`validation`"),
        ("regimes:", f"  twin: {{{YOLO_SETTINGS}, device: cpu}}\nregimes:", ":9: detectors.twin.device", "'yolo'"),
        ("baseline: base", "validation: splits.test", ":13: validation", "'splits.test'"),
        ("baseline: base", "seeds: [1, 1]", ":13: seeds", "1"),
        ("baseline: base", "contrasts: [[base, base]]", ":13: contrasts[0]", "'base'"),
        ("{train: splits.train}", "{}", ":10: regimes.base", "stages"),
        ("{train: splits.train}", "{train: extra, seeds: [7]}", ":10: regimes.base.seeds", "7"),
        ("  mixed:", "  ../up:", ":11: regimes.../up", "'../up'"),
        ("  mixed:", "  Base:", ":9: regimes", "'Base'"),
        ("  mixed:", "  base:", ":11", '"base"'),
        ("  mixed:", "\tmixed:", ":11", "YAML"),
        ("name: trial", "name:", ":1: name", "value"),
        ("[a, b]", "[a, all]", ":2: classes", "'all'"),
        ("test: [splits.test]\n", "", "", "'test'"),
        (YOLO_SETTINGS, "type: predictions, files: 'p/{regime}.json'", ":8: detectors.yolo.files", "{seed}"),
        (YOLO_SETTINGS, "type: predictions, files: 'p/{run}.json'", ":8: detectors.yolo.files", "{run}"),
    ],
)
def test_an_error_names_the_line_the_key_and_a_value(tmp_path, old, new, expected_location, expected_fragment):
    assert old in STUDY
    with pytest.raises(UserError) as error:
        load_design(tmp_path, STUDY.replace(old, new))
    prefix = f"{tmp_path / 'study.yaml'}{expected_location}: "
    assert str(error.value).startswith(prefix)
    assert expected_fragment in str(error.value).removeprefix(prefix)


@pytest.mark.parametrize(
    "content",
    [
        STUDY.replace("\n", "\r\n").encode("utf-8-sig"),
        STUDY.encode("utf-16"),
        "# A title\n---\n" + STUDY.replace("[splits.test]", "splits.test").replace("\n", "\n\n"),
        json.dumps(YAML().load(STUDY)),
    ],
    ids=["crlf with bom", "utf-16", "comments and scalars", "json"],
)
def test_encoding_and_formatting_do_not_change_the_design(tmp_path, content):
    assert load_design(tmp_path, content) == load_design(tmp_path, STUDY)


def test_scalars_are_parsed_by_the_type_of_their_key(tmp_path):
    content = STUDY.replace("[a, b]", "[no, 7]").replace("steps: 10", "lr0: 5e-4, optimizer: sgd")
    design = load_design(tmp_path, content.replace(" extra: ", " 2024: ").replace("extra]", "2024]"))
    assert design.classes == ["no", "7"]
    assert design.detectors["yolo"].lr0 == 0.0005
    assert design.detectors["yolo"].optimizer == "SGD"
    assert design.datasets["real"].read == [tmp_path / "data" / "real"]
    assert design.get_training_sources("mixed") == ["splits.train", "2024"]


def build_exponential_aliases():
    lines = ["a0: &a0 [x, x]"]
    for level in range(1, 10):
        aliases = ", ".join([f"*a{level - 1}"] * 9)
        lines.append(f"a{level}: &a{level} [{aliases}]")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("content", "expected_limit"),
    [
        (build_exponential_aliases(), MAX_VALUE_COUNT),
        ("a: " + "[" * 5000 + "]" * 5000, MAX_DEPTH),
        ("a: &a [*a]", MAX_DEPTH),
        ("#" * (MAX_FILE_BYTES + 1), MAX_FILE_BYTES),
    ],
    ids=["aliases", "nesting", "recursion", "size"],
)
def test_a_file_that_exceeds_a_limit_is_rejected(tmp_path, content, expected_limit):
    with pytest.raises(UserError, match=f" {expected_limit:,} "):
        load_design(tmp_path, content)


@pytest.mark.parametrize("path", SHIPPED_STUDIES, ids=lambda path: path.stem)
def test_shipped_studies_satisfy_the_models_and_the_schema(path, schema):
    assert open_study(path).design.runs
    jsonschema.validate(YAML(typ="safe").load(path), schema)


@pytest.mark.parametrize(("old", "new"), [("steps", "stpes"), ("baseline: base", "seeds: [first]")])
def test_the_schema_rejects_an_unknown_key_and_a_list_item_of_the_wrong_type(schema, old, new):
    jsonschema.validate(YAML(typ="safe").load(STUDY), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(YAML(typ="safe").load(STUDY.replace(old, new)), schema)
