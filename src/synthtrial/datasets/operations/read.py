"""The operation `read` builds a dataset from the user's image and annotation files."""

import os
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from synthtrial.core.errors import UserError, format_list
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import Finding, finalize_findings
from synthtrial.datasets.io.annotation_metadata import build_metadata_columns, get_scene_groups
from synthtrial.datasets.io.box_table import BoxTableBuilder, get_format_rank
from synthtrial.datasets.io.conversion import ConvertedImage, check_contrast, convert_images
from synthtrial.datasets.io.coverage import (
    check_labels_exist,
    check_unlabeled_images,
    check_unmatched_annotations,
    get_missing_image_path,
)
from synthtrial.datasets.io.groups import infer_groups_from_names, resolve_groups
from synthtrial.datasets.io.image_annotations import ImageAnnotations, ParseOptions
from synthtrial.datasets.io.image_files import ImageFile, inspect_images
from synthtrial.datasets.io.image_lists import check_manifest, find_excluded_images
from synthtrial.datasets.io.layout import discover_scopes
from synthtrial.datasets.io.metadata import Columns, join_metadata, rename_reserved_columns
from synthtrial.datasets.io.naming import get_dataset_root
from synthtrial.datasets.io.provenance import describe_provenance
from synthtrial.datasets.io.scope import ParsedScope
from synthtrial.datasets.io.scope_index import check_label_pairing
from synthtrial.datasets.io.scope_parsing import parse_scope
from synthtrial.datasets.io.splits import assign_splits
from synthtrial.datasets.io.unsupported_images import (
    describe_unsupported_images,
    explain_missing_images,
    find_unsupported_images,
    report_skipped_images,
)
from synthtrial.study.reading import Read

RecordsByImage = dict[Path, list[ImageAnnotations]]
SplitByImage = dict[Path, str | None]


def build_dataset(spec: Read, context: Context) -> Dataset:
    """Returns the images and labels at the paths `spec.read`.

    Defects that are repaired become warnings and notes among the dataset's findings. Ambiguities become errors, and
    all of them are returned.
    """
    extraction_root = context.directory.absolute() / "unpacked"
    scopes_by_path = _parse_paths(spec, context, extraction_root)
    parsed_scopes = [parsed for path_scopes in scopes_by_path.values() for parsed in path_scopes]
    findings = [] if spec.class_map else _reject_unnamed_classes(scopes_by_path)
    records, splits = _merge_scopes(parsed_scopes)
    all_files = inspect_images(list(records), context.threads, context.library.cache, spec.bands)

    # Apply `exclude` and `manifest`, and check that the remaining images and annotations match.
    missing = [get_missing_image_path(annotations) for parsed in parsed_scopes for annotations in parsed.unmatched]
    excluded = find_excluded_images(spec.exclude, all_files, missing, findings)
    if spec.manifest:
        findings += check_manifest(spec.manifest, all_files, excluded)
    splits = {path: split for path, split in splits.items() if path not in excluded}
    if not splits:
        raise UserError(f"{spec.exclude[0]}: `exclude` leaves no image in dataset '{context.name}'.")
    findings += _check_scopes(parsed_scopes, excluded, splits, spec)
    has_other_errors = any(finding.severity == "error" and finding.kind != "no_labels" for finding in findings)
    if context.purpose.needs_labels and not has_other_errors:
        label_errors: list[Finding] = []
        for path, path_scopes in scopes_by_path.items():
            label_errors += check_labels_exist(path, path_scopes, spec)
        findings = label_errors + findings

    # Check the image files, and convert those that are not plain 8-bit images.
    if context.purpose.shows_pixels and "transparent" not in spec.accept:
        findings += _reject_transparent_images([path for path in splits if all_files[path].is_transparent])
    files = _filter_readable_files({path: all_files[path] for path in splits}, findings)
    findings += report_skipped_images(records)
    if "first_frame" not in spec.accept:
        findings += _reject_animations(files)
    copies = convert_images(files, spec, context, findings)

    # Build the table of boxes.
    paths = list(files)
    root = _find_common_root(parsed_scopes, list(records), extraction_root)
    image_ids = [_format_image_id(context.name, path, root, extraction_root) for path in paths]
    all_records = (annotations for path in paths for annotations in records[path])
    box_builder = BoxTableBuilder(spec, context.classes, findings, all_records)
    for image_id, path in zip(image_ids, paths, strict=True):
        if records[path]:
            box_builder.add_image(image_id, [(annotations, files[path]) for annotations in records[path]])
    columns: Columns = {
        "image_id": list(image_ids),
        "path": [str(path) for path in paths],
        "sha256": [files[path].sha256 for path in paths],
        "split": [splits[path] for path in paths],
        **_build_id_columns(paths, records, box_builder),
        **_build_conversion_columns(paths, copies),
    }
    boxes = box_builder.build_table()
    ids_with_boxes = set(boxes["image_id"].unique())
    paths_with_boxes = {path for image_id, path in zip(image_ids, paths, strict=True) if image_id in ids_with_boxes}
    # A cutout's shape may be only in its alpha channel.
    visible = {path: file for path, file in files.items() if "transparent" in spec.accept or not file.is_transparent}
    findings += check_contrast(visible, copies, paths_with_boxes)

    # Build the table of images.
    metadata_records = [_find_metadata_record(records[path]) for path in paths]
    scenes = get_scene_groups(metadata_records)
    metadata = build_metadata_columns(metadata_records, image_ids, boxes, root)
    if spec.metadata:
        metadata = metadata | join_metadata(spec.metadata, all_files, paths, findings)
    columns |= _build_group_columns(spec, parsed_scopes, paths, metadata, scenes, findings)
    columns |= rename_reserved_columns(metadata, spec.metadata, findings)
    is_declared_empty = spec.format == "images" or "no_labels" in spec.accept
    images = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String)).with_columns(
        width=pl.Series([files[path].width for path in paths], dtype=pl.Int64),
        height=pl.Series([files[path].height for path in paths], dtype=pl.Int64),
        unlabelled=pl.Series([not (records[path] or is_declared_empty) for path in paths], dtype=pl.Boolean),
        copy_of=pl.when(pl.col("copy_of").is_not_null()).then(pl.col("sha256").min().over("copy_of")),
    )
    emptied_ids = box_builder.emptied_image_ids
    if spec.drop_emptied and emptied_ids:
        images = images.filter(~pl.col("image_id").is_in(emptied_ids))
        message = f"`drop_emptied` excludes the {len(emptied_ids)} images that show only dropped classes."
        findings.append(Finding("note", "dropped_images", None, None, message))
    return Dataset.from_tables(images, boxes, finalize_findings(findings, context.name))


def _parse_paths(spec: Read, context: Context, extraction_root: Path) -> dict[Path, list[ParsedScope]]:
    """Returns the scopes of each path of `spec.read`. Embedded images are extracted below `extraction_root`."""
    scopes_by_path = {}
    for index, path in enumerate(spec.read):
        directory = extraction_root / str(index) if len(spec.read) > 1 else extraction_root
        scopes_by_path[path] = _parse_path(path, ParseOptions(spec, directory, context.purpose.needs_labels))
    return scopes_by_path


def _parse_path(path: Path, options: ParseOptions) -> list[ParsedScope]:
    """Returns the scopes of `path`. Raises a UserError with the most likely cause if they have no image."""
    parsed_scopes = [parse_scope(scope, options) for scope in discover_scopes(path, options.spec)]
    if any(parsed.annotations_by_image for parsed in parsed_scopes):
        return parsed_scopes
    unsupported = find_unsupported_images(path if path.is_dir() else get_dataset_root(path.parent))
    findings = list(describe_unsupported_images(unsupported))[:1]
    for parsed in parsed_scopes:
        findings += parsed.findings
        findings += check_unmatched_annotations(parsed, ())
    errors = [str(finding) for finding in dict.fromkeys(findings) if finding.severity == "error"]
    if errors:
        shown_count = 2 if unsupported else 1
        raise UserError(f"{path}: no images could be read. {' '.join(errors[:shown_count])}")
    raise UserError(f"{path}: contains no images, and no annotations that name any. Correct the path.")


def _merge_scopes(parsed_scopes: list[ParsedScope]) -> tuple[RecordsByImage, SplitByImage]:
    """Returns the records and the split of each image, in row order. An image in several scopes counts once."""
    records: RecordsByImage = {}
    splits: SplitByImage = {}
    for parsed in parsed_scopes:
        scope_splits = assign_splits(parsed)
        ranked = {
            path: sorted(image_records, key=get_format_rank)
            for path, image_records in parsed.annotations_by_image.items()
        }
        for path in sorted(ranked, key=lambda path: _get_row_sort_key(path, ranked[path])):
            records.setdefault(path, []).extend(ranked[path])
            previous_split = splits.get(path)
            split = scope_splits[path]
            if previous_split and split and previous_split != split:
                message = f"is in the splits {previous_split} and {split}. Keep it in one."
                parsed.findings.append(Finding("error", "several_splits", path, None, message))
            splits[path] = previous_split or split
    return records, splits


def _get_row_sort_key(path: Path, records: list[ImageAnnotations]) -> tuple[object, ...]:
    """Sorts by the annotation file's image ids where it has them, since pycocotools breaks tied scores by them."""
    source_id = records[0].source_id if records else None
    if source_id is not None:
        return 0, str(records[0].file), isinstance(source_id, str), source_id
    return 1, str(path)


def _check_scopes(
    parsed_scopes: list[ParsedScope], excluded: set[Path], splits: SplitByImage, spec: Read
) -> Iterator[Finding]:
    """Yields the findings of `parsed_scopes`, and those on unmatched images and annotations, but none on `excluded`."""
    yield from check_label_pairing(parsed_scopes)
    excluded_files = set(map(str, excluded))
    for parsed in parsed_scopes:
        yield from (finding for finding in parsed.findings if finding.file not in excluded_files)
        missing_names = [
            annotations.name
            for annotations in parsed.unmatched
            if annotations.shapes and get_missing_image_path(annotations) not in excluded
        ]
        yield from explain_missing_images(parsed.scope.root, missing_names)
        yield from check_unmatched_annotations(parsed, excluded)
        yield from check_unlabeled_images(parsed, splits, spec)
        yield from describe_provenance(spec, parsed.scope)


def _reject_unnamed_classes(scopes_by_path: dict[Path, list[ParsedScope]]) -> list[Finding]:
    """Returns an error if several paths have class ids without names, since their ids may not correspond."""
    paths = [path for path, scopes in scopes_by_path.items() if any(parsed.has_unnamed_classes for parsed in scopes)]
    if len(paths) < 2:
        return []
    message = (
        f"{format_list(paths)} have no class names, and may number their classes differently. "
        "Give each a `classes.txt`, or set `names` if their class ids are the same."
    )
    return [Finding("error", "no_class_names", None, None, message)]


def _reject_transparent_images(paths: list[Path]) -> list[Finding]:
    if not paths:
        return []
    message = (
        f"is transparent, as are {len(paths) - 1} more. Without alpha, their transparent pixels would get the color "
        "stored there, usually black. Use them only through `replace_background`, or set `accept: [transparent]` if "
        "that color is intended. If the fourth channel is a band, such as infrared or depth, set `bands`."
    )
    return [Finding("error", "transparent", paths[0], None, message)]


def _reject_animations(files: dict[Path, ImageFile]) -> Iterator[Finding]:
    for path, file in files.items():
        if file.frame_count > 1:
            message = (
                f"is an animation with {file.frame_count} frames (pages), and annotations do not say which one they "
                "describe. Save that frame as an image, `exclude` the file, or set `accept: [first_frame]`."
            )
            yield Finding("error", "animated_image", path, None, message)


def _filter_readable_files(files: dict[Path, ImageFile], findings: list[Finding]) -> dict[Path, ImageFile]:
    """Returns those of `files` that can be decoded, and appends an error to `findings` for each other one."""
    readable = {}
    for path, file in files.items():
        if file.error_message:
            findings.append(Finding("error", "unreadable_image", path, None, file.error_message))
        else:
            readable[path] = file
    return readable


def _find_common_root(parsed_scopes: list[ParsedScope], images: list[Path], extraction_root: Path) -> str:
    """Returns the deepest directory that contains all scopes and all `images` that were not extracted."""
    directories = {path.parent for path in images if not str(path).startswith(f"{extraction_root}/")}
    return os.path.commonpath({parsed.scope.root for parsed in parsed_scopes} | directories)


def _format_image_id(dataset_name: str, path: Path, root: str, extraction_root: Path) -> str:
    relative_path = str(path).removeprefix(str(extraction_root)).removeprefix(root).lstrip("/")
    return f"{dataset_name}/{relative_path}"


def _find_metadata_record(records: list[ImageAnnotations]) -> ImageAnnotations | None:
    return next((annotations for annotations in records if annotations.metadata or annotations.scene), None)


def _build_id_columns(paths: list[Path], records: RecordsByImage, box_builder: BoxTableBuilder) -> Columns:
    """Returns `source_id` and `categories`. An image without a label file takes the categories of its directory."""
    source_ids = [records[path][0].source_id if records[path] else None for path in paths]
    by_image = {path: box_builder.serialize_categories(records[path][0].categories) for path in paths if records[path]}
    by_directory = {path.parent: categories for path, categories in by_image.items()}
    return {
        "source_id": [None if source_id is None else str(source_id) for source_id in source_ids],
        "categories": [by_image[path] if path in by_image else by_directory.get(path.parent) for path in paths],
    }


def _build_conversion_columns(paths: list[Path], copies: dict[Path, ConvertedImage]) -> Columns:
    return {
        "converted_path": [copies[path].path if path in copies else None for path in paths],
        "converted_sha256": [copies[path].sha256 if path in copies else None for path in paths],
        "pixel_range": [copies[path].value_range if path in copies else None for path in paths],
    }


def _build_group_columns(
    spec: Read,
    parsed_scopes: list[ParsedScope],
    paths: list[Path],
    metadata: Columns,
    scenes: list[str | None],
    findings: list[Finding],
) -> Columns:
    """Returns `group` and `copy_of`. The setting `group` replaces the groups that scenes and file names imply."""
    if spec.group:
        return {"group": resolve_groups(spec.group, metadata, paths, findings), "copy_of": [None] * len(paths)}
    descriptions = [file for parsed in parsed_scopes for file in parsed.scope.descriptions]
    videos, uploads = infer_groups_from_names(paths, descriptions)
    groups = [scene or video or upload for scene, video, upload in zip(scenes, videos, uploads, strict=True)]
    return {"group": groups, "copy_of": uploads}
