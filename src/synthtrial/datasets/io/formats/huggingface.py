"""Parses Hugging Face datasets: an ImageFolder with a `metadata` file, or Parquet or Arrow with embedded images."""

import ast
import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from synthtrial.core.errors import format_list
from synthtrial.datasets.io.file_parsers import UnreadableFileError, normalize_column_name, read_csv
from synthtrial.datasets.io.formats.interface import AnnotationFormat, RecordsWithImages, skip_loading
from synthtrial.datasets.io.image_annotations import (
    DEFAULT_CLASS,
    ImageAnnotations,
    ParseOptions,
    Shape,
    create_label,
    flatten_metadata,
    is_flag_set,
    parse_image_size,
)
from synthtrial.datasets.io.naming import get_suffix, parse_split_name
from synthtrial.datasets.io.rotation import ANGLE_KEY, find_angle

Row = dict[str, Any]
ClassLabelNames = dict[str, list[str]]  # the names of each `ClassLabel` column, whose values are indices
BOX_KEYS = ("bbox", "bboxes", "boxes", "box")
CLASS_KEYS = (
    *("categoryname", "categorynames", "classname", "labelname", "category", "categories", "label", "labels"),
    *("class", "classes", "classlabels", "categoryid", "categoryids", "classid", "name", "names"),
)
SIZE_KEYS = ("width", "height")


def parse_huggingface(
    file: Path, rows: Iterable[tuple[int, Row]] | None, options: ParseOptions
) -> list[ImageAnnotations] | None:
    """Returns a record for each of the numbered `rows` of `file`, or None if they have no images or no boxes.

    `rows` is None for a Parquet or Arrow file, which is read here because `options` says where its images go.
    """
    class_labels: ClassLabelNames = {}
    if rows is None:
        from synthtrial.datasets.io.formats import huggingface_files  # Lazy, because it loads Polars.

        rows = huggingface_files.iter_records(file, options.extraction_directory)
        class_labels = huggingface_files.read_class_labels(file)
    is_text_file = get_suffix(file.name) in (".jsonl", ".csv")
    split = parse_split_name(file.stem.partition("-")[0]) or parse_split_name(file.parent.name, allow_extra_words=True)
    records = []
    has_boxes = False
    for row_number, row in rows:
        cells = _normalize_keys(row) if isinstance(row, dict) else {}
        image = cells.get("filename") or cells.get("imagefilename")
        if not image or not isinstance(image, str):
            return None
        record = ImageAnnotations(
            "huggingface",
            file,
            image,
            line=row_number if is_text_file else None,
            size=parse_image_size(*map(cells.get, SIZE_KEYS)),
            split=split,
            candidate_paths=(image,),
            is_complete=True,
            metadata=_extract_metadata(row, class_labels, has_inline_boxes=bool(cells.keys() & BOX_KEYS)),
        )
        objects = _find_objects(cells)
        has_boxes |= objects is not None
        for number, entry in enumerate(objects or [], 1):
            location = f"object {number}" if is_text_file else f"row {row_number}, object {number}"
            _add_object(record, entry, location, class_labels, options)
        records.append(record)
    return records if has_boxes else None


def finalize_records(pairs: RecordsWithImages, options: ParseOptions) -> None:
    """Converts the boxes of `pairs` from the format that `options` sets or that fits, and reports unnamed classes."""
    from synthtrial.datasets.io.box_format_inference import resolve_box_format

    resolve_box_format(pairs, options.spec.box_format)
    records = [record for record, _ in pairs if record.shapes and not record.categories]
    labels = {shape.label for record in records for shape in record.shapes}
    if labels and all(map(str.isdecimal, labels)):
        message = f"no class names were found, so the classes are named {format_list(sorted(labels))}. Set `names`."
        records[0].add_finding("warning", "no_class_names", None, message)


def _load_table(file: Path) -> list[tuple[int, Row]]:
    csv_rows = read_csv(file, lambda values: bool({"objects", *BOX_KEYS} & set(map(normalize_column_name, values))))
    if csv_rows is None:
        return []
    _, header = next(csv_rows)
    rows = []
    for line, values in csv_rows:
        row = {name: _parse_nested_cell(file, line, value) for name, value in zip(header, values, strict=False)}
        rows.append((line, row))
    return rows


def _parse_nested_cell(file: Path, line: int, cell: str) -> Any:
    """Returns the list or mapping in `cell`, as JSON or as pandas writes it. Any other `cell` is returned as it is."""
    if not cell.startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell) if '"' in cell else ast.literal_eval(cell)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        raise UnreadableFileError(file, line, f"'{cell:.40}' is truncated or not a list. Export it again.") from None


def _normalize_keys(row: Row) -> Row:
    return {normalize_column_name(key): value for key, value in row.items()}


def _extract_metadata(row: Row, class_labels: ClassLabelNames, has_inline_boxes: bool) -> dict[str, str]:
    """Returns the columns of `row` that describe neither the image file nor its objects."""
    reserved_keys = {"filename", "imagefilename", "objects", *SIZE_KEYS}
    if has_inline_boxes:
        reserved_keys.update(CLASS_KEYS)
    metadata = {}
    for name, value in row.items():
        key = normalize_column_name(name)
        if key not in reserved_keys:
            metadata[name] = _decode_class_label(value, class_labels.get(key))
    return flatten_metadata(metadata)


def _find_objects(cells: Row) -> Iterator[Row] | None:
    """Returns the objects of a row, or None if it has no boxes.

    They are a list of mappings or a mapping of parallel lists: under `objects`, in `cells` itself, or in any cell.
    """
    for container in (cells.get("objects"), cells, *cells.values()):
        if isinstance(container, list) and container and isinstance(container[0], dict):
            entries = list(map(_normalize_keys, container))
            if entries[0].keys() & BOX_KEYS:
                return iter(entries)
        elif isinstance(container, dict):
            objects = _transpose_lists(container)
            if objects is not None:
                return objects
    return iter([]) if cells.get("objects") == [] else None


def _transpose_lists(container: Row) -> Iterator[Row] | None:
    """Returns one mapping for each object in the parallel lists of `container`, or None if it has no boxes."""
    lists = {normalize_column_name(key): value for key, value in container.items() if isinstance(value, list)}
    box_key = next((key for key in BOX_KEYS if key in lists), None)
    if box_key is None:
        return None
    boxes = lists[box_key]
    if any(not isinstance(box, list) for box in boxes):  # `container` is a single object.
        return iter([_normalize_keys(container)])
    keys = [key for key in lists if key in (box_key, "iscrowd", *CLASS_KEYS)]
    keys += [key for key in lists if ANGLE_KEY.fullmatch(key) and len(lists[key]) == len(boxes)]
    return (dict(zip(keys, values, strict=True)) for values in zip(*map(lists.get, keys), strict=True))


def _decode_class_label(value: Any, names: list[str] | None) -> Any:
    return names[value] if names and isinstance(value, int) and 0 <= value < len(names) else value


def _add_object(
    record: ImageAnnotations, entry: Row, location: str, class_labels: ClassLabelNames, options: ParseOptions
) -> None:
    class_key = next((key for key in CLASS_KEYS if key in entry), "")
    class_value = entry.get(class_key, DEFAULT_CLASS)
    if isinstance(class_value, float) and class_value.is_integer():
        class_value = int(class_value)
    names = options.spec.names or class_labels.get(class_key) or []
    class_id = class_value if names and isinstance(class_value, int) else None
    if class_id is not None and not 0 <= class_id < len(names):
        message = f"class {class_id} is not among the {len(names)} names. Set `names`."
        record.add_finding("error", "unknown_class_id", location, message)
        return
    values = record.parse_coordinates(next(entry[key] for key in BOX_KEYS if key in entry), location, 4)
    if not values:
        return
    if names:
        record.categories = _build_categories(tuple(names))
    label = create_label(_decode_class_label(class_value, names), class_id)
    # The values stay as they were written until `finalize_records` knows their format.
    box = (values[0], values[1], values[2], values[3])
    record.shapes.append(Shape(label, box, location, is_flag_set(entry.get("iscrowd")), rotation=find_angle(entry)))


@lru_cache
def _build_categories(names: tuple[str, ...]) -> dict[str, str]:
    return {str(class_id): create_label(name, class_id) for class_id, name in enumerate(names)}


FORMAT = AnnotationFormat(
    suffixes=(".jsonl", ".csv", ".parquet", ".arrow"),
    parse=parse_huggingface,
    file_name_pattern=r".*\.(jsonl|parquet|arrow)|metadata\.csv",
    loaders={".csv": _load_table, ".parquet": skip_loading, ".arrow": skip_loading},
    finalize=finalize_records,
)
