"""The operation `relabel` matches annotations to images by content, and otherwise by name."""

import shutil

import pytest
from datasets.io.exports import (
    CAT,
    CAT_ROW,
    DOG,
    WRITERS,
    export_coco,
    export_voc,
    export_yolo,
    get_box_rows,
    get_finding_locations,
    load_dataset,
    write_files,
)
from PIL import Image, ImageOps

from synthtrial.datasets.context import Context
from synthtrial.datasets.operations import relabel
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.reading import Relabel


@pytest.fixture
def source(tmp_path):
    write_files(tmp_path, {"ds/my cat.jpg": None, "ds/x/1.jpg": None, "ds/y/1.jpg": None})
    write_files(tmp_path, {"m.csv": "path,scene\nds/my cat.jpg,01\nds/x/1.jpg,02\nds/y/1.jpg,03"})
    return load_dataset(tmp_path / "ds", metadata=tmp_path / "m.csv")


def relabel_dataset(source, directory):
    context = Context("new", ("cat", "dog"), DatasetStore(directory, {"old": source}))
    return relabel.build_dataset(Relabel(relabel="old", annotations=directory), context)


def export_annotations(source, name_template="{}.jpg"):
    _, second, third = source.images["sha256"]
    stems = {"my_cat": [CAT], f"1-{second[:8]}": [], f"1-{third[:8]}": [DOG]}
    return {name_template.format(stem): boxes for stem, boxes in stems.items()}


def assert_attached(source, dataset):
    assert get_finding_locations(dataset, "error") == []
    assert dataset.images.drop("source_id", "categories", "unlabelled").equals(
        source.images.drop("source_id", "categories", "unlabelled")
    )
    assert dataset.boxes["image_id"].to_list() == ["d/my cat.jpg", "d/y/1.jpg"]
    assert get_box_rows(dataset) == [CAT_ROW, ("dog", 0.75, 0.75, 0.5, 0.5)]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "name_template", ["{}.jpg", "0a1b2c3d-{}.jpg", "{}_jpg.rf.0123456789abcdef0123456789abcdef.jpg"]
)
def test_annotations_without_images_match_by_name(source, tmp_path, writer, name_template):
    assert_attached(
        source,
        relabel_dataset(source, write_files(tmp_path / "new", writer(export_annotations(source, name_template)))),
    )


def test_copies_match_by_content_whatever_their_names(source, tmp_path):
    labels = {"c.jpg": [CAT], "my cat.jpg": [], "a.jpg": [DOG]}
    (write_files(tmp_path / "new", export_voc(labels)) / "images").mkdir()
    for path, name in zip(source.images["path"], labels, strict=True):
        shutil.copy(path, tmp_path / "new/images" / name)
    assert_attached(source, relabel_dataset(source, tmp_path / "new"))


def test_resized_copies_transfer_their_boxes_and_flipped_ones_do_not(source, tmp_path):
    labels = {}
    for name, boxes in export_annotations(source).items():
        labels[name] = [(label, x0 * 2, y0 * 3, x1 * 2, y1 * 3) for label, x0, y0, x1, y1 in boxes]
    (write_files(tmp_path / "new", export_coco(labels, (160, 180))) / "images").mkdir()
    for path, name in zip(source.images["path"], labels, strict=True):
        Image.open(path).resize((160, 180)).save(tmp_path / "new/images" / name)
    assert_attached(source, relabel_dataset(source, tmp_path / "new"))
    ImageOps.mirror(Image.open(tmp_path / "new/images/my_cat.jpg")).save(tmp_path / "new/images/my_cat.jpg")
    assert ("other_picture", "my_cat.jpg", None) in get_finding_locations(
        relabel_dataset(source, tmp_path / "new"), "error"
    )


def test_missing_ambiguous_and_unused_annotations_are_reported(source, tmp_path):
    dataset = relabel_dataset(
        source, write_files(tmp_path / "new", export_yolo({"my cat.jpg": [CAT], "1.jpg": [CAT], "z.jpg": [CAT]}))
    )
    assert get_finding_locations(dataset, "error") == [
        ("ambiguous_image", "1.txt", None),
        *[("no_annotation", "1.jpg", None)] * 2,
    ]
    assert get_finding_locations(dataset, "warning") == [("unused_annotations", "z.txt", None)]
