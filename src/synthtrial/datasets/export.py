"""Exports a dataset as image files with YOLO or COCO annotations."""

import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl
from PIL import ExifTags, Image
from ruamel.yaml import YAML

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.columns import select_columns
from synthtrial.core.csv_files import format_csv
from synthtrial.core.errors import UserError
from synthtrial.core.files import require_unchanged
from synthtrial.core.pixels import load_rgb
from synthtrial.core.progress import track_progress
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.io.naming import is_description, normalize_name
from synthtrial.datasets.io.split_names import get_split_family, get_split_roles
from synthtrial.datasets.output_directory import OutputDirectory

# The formats that every trainer can read, by their names in Pillow.
SUFFIXES_BY_FORMAT = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",), "BMP": (".bmp",), "WEBP": (".webp",)}


def export_dataset(dataset: Dataset, classes: Sequence[str], layout: str, output_directory: Path) -> None:
    """Writes `dataset` into the empty `output_directory`, with labels in `layout`, which is `yolo` or `coco`.

    The images keep their names, in one directory for each split. `classes` gives the order of the class ids, and
    `metadata.csv` holds the metadata columns.
    """
    require_empty_directory(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    output = OutputDirectory(output_directory)
    try:
        images = _copy_images(dataset, output)
        write_labels = {"yolo": _write_yolo, "coco": _write_coco_splits}[layout]
        write_labels(Dataset(images, dataset.boxes), classes, output)
        output.write_text("metadata.csv", format_csv(_build_metadata_table(images, dataset.metadata_columns)))
    except BaseException:  # A partial export would be mistaken for a complete dataset.
        output.remove_created_paths()
        raise


def _build_metadata_table(images: pl.DataFrame, metadata_columns: list[str]) -> pl.DataFrame:
    table = select_columns(images, ["path", "split", "group", "unit", *metadata_columns])
    alias = "metadata_filename"  # for a user's own column `filename`
    while alias in metadata_columns:
        alias = f"metadata_{alias}"
    return table.rename({"path": "filename", "filename": alias}, strict=False)


def require_empty_directory(directory: Path) -> None:
    """Raises a UserError if `directory` exists and is not an empty directory."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} exists and is not empty, and is left unchanged. Choose a new or empty directory.")


def write_coco(dataset: Dataset, classes: Sequence[str], output_directory: Path) -> Dataset:
    """Writes EXIF-transposed copies of the images of `dataset`, and `annotations.json`, into `output_directory`.

    Images are numbered from 1 in order of content, so that no name or path is exposed. `classes` gives the order of
    the category ids. Returns the dataset with the image ids of that file as `source_id`.
    """
    output_directory.mkdir(parents=True)
    output = OutputDirectory(output_directory)
    images = dataset.images.sort("sha256", "image_id").with_columns(source_id=pl.int_range(1, pl.len() + 1))
    rows = Dataset(images, dataset.boxes).converted.images["source_id", "path", "sha256"].rows()
    verify_once = cache(require_unchanged)  # A mix repeats images.
    names = [_copy_image(verify_once(path, sha256), output, f"{source_id:06}") for source_id, path, sha256 in rows]
    boxes = dataset.objects.with_columns(polygon=None).sort("class", *CXCYWH)
    copies = Dataset(images.with_columns(path=pl.Series(names, dtype=pl.String)), boxes)
    output.write_text("annotations.json", json.dumps(_build_coco_document(copies, classes, digits=4)))
    return Dataset(images.cast({"source_id": pl.String}), dataset.boxes)


def _copy_images(dataset: Dataset, output: OutputDirectory) -> pl.DataFrame:
    """Copies the images, and returns their table with each copy's relative `path` and its directory as `split`."""
    directory_names = {split: re.sub(r"[^\w+-]", "_", split) for split in dataset.splits}
    images = dataset.images
    if directory_names:
        images = images.with_columns(pl.col("split").replace(directory_names).fill_null("other"))
    stems = [re.sub(r"^[.~\s]+|\s+$|[\\\x00-\x1f]", "_", Path(path).stem) for path in images["path"]]
    stem_counts = Counter(map(normalize_name, stems))
    used_counts = Counter[str]()
    copy_paths = []
    rows = zip(stems, Dataset(images, dataset.boxes).converted.images["path", "sha256", "split"].rows(), strict=True)
    for stem, (path, sha256, split) in track_progress(rows, images.height, "Copying images"):
        # Generators repeat their names in every scene, and a label file `classes.txt` would be read as the class list.
        if stem_counts[normalize_name(stem)] > 1 or is_description(f"{stem}.txt"):
            stem = f"{sha256[:8]}_{stem}"
        key = normalize_name(stem)
        used_counts[key] += 1
        if used_counts[key] > 1:
            stem += f"-{used_counts[key]}"
        copy_paths.append(_copy_image(require_unchanged(path, sha256), output, str(Path("images", split or "", stem))))
    return images.with_columns(path=pl.Series(copy_paths))


def _copy_image(path: str, output: OutputDirectory, stem: str) -> str:
    """Copies the image at `path` to `stem` in `output`, as a PNG if need be, and returns the copy's relative path."""
    with Image.open(path) as image:
        has_default_orientation = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        suffixes = SUFFIXES_BY_FORMAT.get(str(image.format).replace("MPO", "JPEG"), ())
    if has_default_orientation and suffixes:
        source_suffix = Path(path).suffix
        name = stem + (source_suffix if source_suffix.lower() in suffixes else suffixes[0])
        output.write_bytes(name, Path(path).read_bytes())
    else:  # Libraries differ in whether they apply the EXIF orientation.
        name = f"{stem}.png"
        encoded = io.BytesIO()
        Image.fromarray(load_rgb(path)).save(encoded, "PNG", compress_level=1)
        output.write_bytes(name, encoded.getvalue())
    return name


def _write_yolo(dataset: Dataset, classes: Sequence[str], output: OutputDirectory) -> None:
    boxes = dataset.objects.select("image_id", "class", *CXCYWH).rows_by_key("image_id")
    class_ids = {name: class_id for class_id, name in enumerate(classes)}
    for image_id, path in dataset.images["image_id", "path"].rows():
        lines = []
        for name, *box in boxes.get(image_id, []):
            coordinates = " ".join(f"{value:.10f}" for value in box)
            lines.append(f"{class_ids[name]} {coordinates}\n")
        output.write_text(Path("labels", *Path(path).parts[1:]).with_suffix(".txt"), "".join(lines))
    output.write_text("data.yaml", _format_data_yaml(dataset.splits, classes))


def _format_data_yaml(splits: list[str], classes: Sequence[str]) -> str:
    directories: dict[str, list[str]] = {"train": [], "val": [], "test": []}
    for split, role in get_split_roles(splits).items():
        if get_split_family(split) or len(splits) == 1:
            directories["val" if role == "validation" else role].append(f"images/{split}")
    if not splits:
        directories["train"].append("images")
    stream = io.StringIO()
    if directories["train"] and not directories["val"]:
        stream.write(
            "# Ultralytics requires `val`. It names the training images, so that no test image affects a run.\n"
        )
        directories["val"] = [*directories["train"]]
    yaml = YAML(typ="safe", pure=True)
    # Strings are quoted, since Ultralytics reads YAML 1.1, in which a class called `no` is false.
    yaml.default_style = '"'  # type: ignore[assignment]
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump({role: paths[0] if len(paths) == 1 else paths for role, paths in directories.items() if paths}, stream)
    stream.write("".join(f"{role}:\n" for role in ("train", "val") if not directories[role]))
    yaml.dump({"names": list(classes)}, stream)
    return stream.getvalue()


def _write_coco_splits(dataset: Dataset, classes: Sequence[str], output: OutputDirectory) -> None:
    """Writes `annotations/instances_<split>.json` for the files in `images/<split>`, as in COCO itself."""
    images = dataset.images.with_columns(
        pl.col("path").str.extract("([^/]*)$"), source_id=pl.int_range(1, pl.len() + 1)
    )
    for (split,), split_images in images.group_by("split", maintain_order=True):
        file = f"annotations/instances_{split}.json" if split else "annotations/instances.json"
        output.write_text(file, json.dumps(_build_coco_document(dataset.with_images(split_images), classes, digits=8)))


def _build_coco_document(dataset: Dataset, classes: Sequence[str], digits: int) -> dict[str, Any]:
    """Returns a COCO document with `source_id` as each image's id, and `path` as its file name."""
    images = dataset.images.select(id="source_id", file_name="path", width="width", height="height")
    boxes = dataset.boxes.join(
        dataset.images["image_id", "source_id", "width", "height"], on="image_id", maintain_order="left"
    )
    annotations: list[dict[str, Any]] = []
    for box in boxes.sort("source_id", maintain_order=True).iter_rows(named=True):
        size = box["width"], box["height"]
        width = box["w"] * size[0]
        height = box["h"] * size[1]
        left = box["cx"] * size[0] - width / 2
        top = box["cy"] * size[1] - height / 2
        bbox = [max(round(value, digits), 0) for value in (left, top, width, height)]
        area = round(width * height, digits)
        entry = {"image_id": box["source_id"], "bbox": bbox, "area": area, "iscrowd": int(box["crowd"])}
        if box["polygon"]:
            entry["segmentation"] = [[round(value * size[index % 2], 2) for index, value in enumerate(box["polygon"])]]
        box_classes = classes if box["class"] is None else [box["class"]]
        for name in box_classes:
            annotations.append({"id": len(annotations) + 1, "category_id": classes.index(name) + 1} | entry)
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(classes, 1)]
    return {"info": {}, "images": images.to_dicts(), "annotations": annotations, "categories": categories}
