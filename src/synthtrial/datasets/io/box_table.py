"""Builds a dataset's box table from annotation records, with the study's class names."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.class_matching import casefold_class_name
from synthtrial.core.errors import format_list, suggest_choice
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.class_mapping import WILDCARD, ClassMapper
from synthtrial.datasets.io.image_annotations import ANY_CLASS, UNNAMED_PREFIX, ImageAnnotations, Shape
from synthtrial.datasets.io.image_files import ImageFile
from synthtrial.datasets.io.sanitization import (
    find_refuted_sizes,
    is_same_annotation,
    is_valid_as_xywh,
    sanitize_shapes,
)
from synthtrial.study.annotation_formats import ANNOTATION_FORMATS
from synthtrial.study.annotations import AnnotationOperation

# Attributes that some formats have for each object. A dataset has only the columns for which it has values.
OPTIONAL_COLUMNS = {"visibility": pl.Float64, "asset": pl.String, "track": pl.String}
FORMAT_RANKS = {name: rank for rank, name in enumerate(ANNOTATION_FORMATS)}
MIN_SWAPPED_COUNT = 5
MIN_SWAPPED_FRACTION = 0.2


def get_format_rank(record: ImageAnnotations) -> int:
    """Returns the sort key of `record` among several exports of the same labels. The richest format is first."""
    return FORMAT_RANKS[record.format]


class BoxTableBuilder:
    """Collects the bounding boxes of one dataset, image by image."""

    def __init__(
        self,
        spec: AnnotationOperation,
        classes: Sequence[str] | None,
        findings: list[Finding],
        records: Iterable[ImageAnnotations],
    ) -> None:
        """Creates a builder that maps labels to `classes` as `spec` says, and appends its findings to `findings`.

        `records` are all records of the dataset. Their class lists determine where letter case matters.
        """
        self.spec = spec
        self.findings = findings
        records = list(records)
        self.mapper = ClassMapper(spec.class_map, classes, records)
        self.refuted_sizes = find_refuted_sizes(records)
        # The points and lines that lie in no bounding box of their class.
        self.unboxed_shapes: list[tuple[ImageAnnotations, Shape]] = []
        # For each box with swapped corners: its file, and whether its values are valid as xywh.
        self.swapped_boxes: list[tuple[Path, bool]] = []
        self.box_counts: Counter[str] = Counter()
        self.first_locations: dict[str, tuple[Path, int | None]] = {}
        self.serialized_categories: dict[int, tuple[dict[str, str], str]] = {}
        self.rows: list[tuple[object, ...]] = []
        self.emptied_image_ids: set[str] = set()  # the images from which `class_map` has dropped every box
        self.boxes = array("d")
        self.points = array("d")

    def add_image(self, image_id: str, records: Sequence[tuple[ImageAnnotations, ImageFile]]) -> None:
        """Adds the boxes of the first of `records` for `image_id`. It is an error if the others differ from it."""
        record, image = records[0]
        shapes = sanitize_shapes(record, image, self.spec.pixels_of, self.refuted_sizes)
        self.findings += record.findings
        for other_record, other_image in records[1:]:
            other_shapes = sanitize_shapes(other_record, other_image, self.spec.pixels_of, self.refuted_sizes)
            if not is_same_annotation(self._map_classes(shapes), self._map_classes(other_shapes), image):
                self.findings.append(_create_conflict_finding(record, other_record))
        self.swapped_boxes += [
            (record.file, is_valid_as_xywh(values, record, image)) for values in record.swapped_boxes
        ]
        self.unboxed_shapes += [(record, shape) for shape in self._find_unboxed_shapes(record)]
        self._count_labels(record, shapes)
        mapped_shapes = self._map_classes(shapes)
        if shapes and not mapped_shapes:
            self.emptied_image_ids.add(image_id)
        self._append_rows(image_id, record, mapped_shapes)

    def serialize_categories(self, names_by_id: dict[str, str] | None) -> str | None:
        """Returns an image's `categories` cell: JSON with the study's class for each category in `names_by_id`."""
        if names_by_id is None:
            return None
        # Many images share one mapping. The cache holds a reference to it, so that its `id` is not reused.
        cache_key = id(names_by_id)
        if cache_key not in self.serialized_categories:
            classes = {category_id: self.mapper.get_class(name) for category_id, name in names_by_id.items()}
            ordered = dict(sorted(classes.items(), key=lambda item: item[0].zfill(9)))
            self.serialized_categories[cache_key] = (names_by_id, json.dumps(ordered))
        return self.serialized_categories[cache_key][1]

    def build_table(self) -> pl.DataFrame:
        """Returns the box table, and records the findings that depend on all images, such as unknown classes."""
        self._check_classes()
        self._check_merged_spellings()
        self._check_class_map_keys()
        self._check_points_and_lines()
        self._check_swapped_corners()
        schema = {"image_id": pl.String, "class": pl.String, "crowd": pl.Boolean, "points": pl.Int64} | OPTIONAL_COLUMNS
        columns = []
        for index, (name, dtype) in enumerate(schema.items()):
            columns.append(pl.Series(name, [row[index] for row in self.rows], dtype))
        boxes = pl.DataFrame(np.frombuffer(self.boxes).reshape(-1, 4), schema=CXCYWH, orient="row")
        table = pl.DataFrame(columns).with_columns(boxes)
        if self.points:
            all_points = pl.lit(pl.Series(np.frombuffer(self.points)).implode()).first()
            lengths = pl.col("points")
            polygon = all_points.list.slice(lengths.cum_sum() - lengths, lengths)
            table = table.with_columns(polygon=pl.when(lengths > 0).then(polygon))
        empty_columns = [name for name in OPTIONAL_COLUMNS if table[name].is_null().all()]
        if self.spec.min_visibility and "visibility" in empty_columns:
            message = (
                f"`min_visibility` is {self.spec.min_visibility:g}, but these annotations have no visibility values. "
                "Remove it."
            )
            self.findings.append(Finding("error", "no_visibility", None, None, message))
        return table.drop("points", *empty_columns)

    def _count_labels(self, record: ImageAnnotations, shapes: list[Shape]) -> None:
        for shape in shapes:
            if shape.label == ANY_CLASS:
                continue
            if not shape.label and self.mapper.is_unnamed(shape.label):
                message = (
                    "the bounding box has no class. Give it one, or name all such boxes with `class_map: {'': NAME}`."
                )
                self.findings.append(record.create_finding("error", "bad_row", shape.location, message))
                continue
            self.box_counts[shape.label] += 1
            if shape.label not in self.first_locations:
                line = shape.location if isinstance(shape.location, int) else None
                self.first_locations[shape.label] = (record.file, line)

    def _append_rows(self, image_id: str, record: ImageAnnotations, shapes: list[Shape]) -> None:
        unique_shapes: dict[tuple[object, ...], Shape] = {}
        for shape in shapes:
            if unique_shapes.setdefault((shape.label, shape.box, shape.crowd), shape) is not shape:
                message = "duplicates another bounding box once their classes are merged, and is dropped."
                record.add_finding("warning", "repeated_box", shape.location, message)
                self.findings.append(record.findings[-1])
                continue
            is_occluded = shape.visibility is not None and shape.visibility < (self.spec.min_visibility or 0)
            is_ignored = shape.crowd or is_occluded
            class_name = None if shape.label == ANY_CLASS else shape.label
            polygon = shape.polygon or ()
            self.rows.append(
                (image_id, class_name, is_ignored, len(polygon), shape.visibility, shape.asset, shape.track)
            )
            self.boxes.extend(shape.box)
            self.points.extend(polygon)

    def _map_classes(self, shapes: list[Shape]) -> list[Shape]:
        """Returns `shapes` with the study's classes as labels, without those that have no such class."""
        targets = [self.mapper.get_class(shape.label) for shape in shapes]
        return [Shape(target, *shape[1:]) for shape, target in zip(shapes, targets, strict=True) if target]

    def _find_unboxed_shapes(self, record: ImageAnnotations) -> Iterator[Shape]:
        """Yields the points and lines whose center lies in no box of their class, as an object's keypoints would."""
        if not record.points_and_lines:
            return
        boxes = np.reshape([shape.box for shape in record.shapes], (-1, 4))
        names = np.array([self.mapper.get_class(shape.label) for shape in record.shapes], object)
        for shape in record.points_and_lines:
            is_inside = (np.abs(boxes[:, :2] - shape.box[:2]) <= boxes[:, 2:] / 2).all(axis=1)
            if self.mapper.get_class(shape.label) not in names[is_inside].tolist():
                yield shape

    def _check_points_and_lines(self) -> None:
        """Records an error for each point or line that is the only annotation of an object to be detected."""
        box_keys = set(map(self.mapper.get_key, self.box_counts))
        for record, shape in self.unboxed_shapes:
            key = self.mapper.get_key(shape.label)
            is_study_class = self.mapper.classes and (
                self.mapper.is_listed(shape.label) or key in self.mapper.spellings
            )
            if (key in box_keys or is_study_class) and self.mapper.get_class(shape.label):
                message = (
                    f"an object of class '{shape.label}' has only a point, line or skeleton, and would count as "
                    "background. Draw its bounding box, or give the shape another class."
                )
                self.findings.append(record.create_finding("error", "not_a_box", shape.location, message))

    def _check_swapped_corners(self) -> None:
        """Records an error if the values that should be maxima are more likely widths and heights."""
        swapped_count = len(self.swapped_boxes)
        is_common = swapped_count >= max(MIN_SWAPPED_COUNT, MIN_SWAPPED_FRACTION * self.box_counts.total())
        if is_common and all(is_valid for _, is_valid in self.swapped_boxes) and self.spec.box_format != "xyxy":
            message = (
                f"{swapped_count} bounding boxes have a maximum below their minimum, and all of them fit their images "
                "as x, y, width, height. Convert them to corners, or set `box_format: xyxy` if they are swapped "
                "corners."
            )
            self.findings.append(Finding("error", "swapped_corners", self.swapped_boxes[0][0], None, message))

    def _check_classes(self) -> None:
        """Records a finding for each label that is unnamed, dropped or not a class of the study."""
        label_counts = [f"{_format_label(label)} ({count})" for label, count in sorted(self.box_counts.items())]
        for label, count in self.box_counts.items():
            mapped_name = self.mapper.apply_class_map(label)
            display_name = _format_label(label)
            file, line = self.first_locations[label]
            if self.mapper.is_unnamed(label):
                message = (
                    f"the class with id {display_name} has {count} bounding boxes and no name. Name it in the "
                    f"annotation file, or set `class_map: {{'{display_name}': NAME}}`, with `null` to drop it."
                )
                self.findings.append(Finding("error", "unnamed_class", file, line, message))
            elif mapped_name is None:
                message = f"`class_map` drops the {count} bounding boxes of class '{display_name}'."
                self.findings.append(Finding("note", "dropped_class", file, line, message))
            elif self.mapper.get_class(label) is None:
                mapping = f", mapped to '{mapped_name}'," if mapped_name != label else ""
                hint = suggest_choice(mapped_name, self.mapper.classes or ())
                if casefold_class_name(mapped_name) in self.mapper.case_sensitive_keys:
                    hint = "This name is declared in several letter cases, and each is a class of its own."
                message = (
                    f"class '{display_name}'{mapping} is not one of the study's classes. {hint} "
                    f"Add it to `classes`, or rename or drop it with `class_map`. "
                    f"Found: {format_list(label_counts, 30)}."
                )
                self.findings.append(Finding("error", "unknown_class", file, line, message))

    def _check_merged_spellings(self) -> None:
        """Records a warning for each class that the annotations spell in several ways."""
        spellings = defaultdict(list)
        for label in self.box_counts:
            if self.mapper.get_class(label) and self.mapper.apply_class_map(label) == label:
                spellings[self.mapper.get_key(label)].append(label)
        for labels in spellings.values():
            if len(labels) > 1:
                message = (
                    f"{format_list(map(repr, labels))} are read as one class. If they are different classes, list "
                    "each in the study's `classes`, or map each in `class_map`."
                )
                self.findings.append(Finding("warning", "merged_classes", *self.first_locations[labels[1]], message))

    def _check_class_map_keys(self) -> None:
        """Records a finding for each key of `class_map` that matches no label."""
        labels = list(self.box_counts)
        for names_by_id, _ in self.serialized_categories.values():
            labels += names_by_id.values()
        valid_keys = {WILDCARD, *map(self.mapper.get_key, labels)}
        wildcard_keys = []
        if WILDCARD in self.mapper.class_map:
            unlisted_labels = [label for label in self.box_counts if not self.mapper.is_listed(label)]
            wildcard_keys = list(map(casefold_class_name, unlisted_labels))
        for name in self.spec.class_map:
            if self.mapper.get_key(name) in valid_keys:
                continue
            hint = suggest_choice(name, list(map(_format_label, labels)))
            message = f"`class_map` names '{name}', which the annotations do not use. {hint}"
            # Without `*`, the class that a misspelled key meant is unknown, which is an error of its own.
            if get_close_matches(casefold_class_name(name), wildcard_keys, cutoff=0.75):
                message += " That class would now match '*'. Correct the key, or remove it."
                self.findings.append(Finding("error", "unused_class_map", None, None, message))
            else:
                self.findings.append(Finding("warning", "unused_class_map", None, None, message))


def _create_conflict_finding(record: ImageAnnotations, other: ImageAnnotations) -> Finding:
    if other.file == record.file:
        message = f"has annotations of '{other.name}' that differ. Keep one, or mark one as ground truth."
    else:
        hint = "Name the file or directory to read" if other.format == record.format else "Set `format`"
        message = f"annotates '{other.name}' differently from {record.file}. {hint}, or remove one of them."
    return Finding("error", "conflicting_labels", other.file, other.line, message)


def _format_label(label: str) -> str:
    return label.removeprefix(UNNAMED_PREFIX)
