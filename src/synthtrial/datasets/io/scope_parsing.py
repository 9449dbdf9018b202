"""Parses the annotation files of a scope, and matches their records to its images."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from synthtrial.core.errors import format_list
from synthtrial.core.progress import track_progress
from synthtrial.datasets.findings import Finding, Severity
from synthtrial.datasets.io import formats
from synthtrial.datasets.io.auxiliary_images import find_auxiliary_images, find_unrecorded_images
from synthtrial.datasets.io.class_name_resolver import ClassNameResolver
from synthtrial.datasets.io.file_parsers import UnreadableFileError, read_prefix
from synthtrial.datasets.io.formats import masks, yolo
from synthtrial.datasets.io.image_annotations import ImageAnnotations, ParseOptions
from synthtrial.datasets.io.image_index import ImageIndex
from synthtrial.datasets.io.naming import get_directory_split, get_suffix, has_split_conflict
from synthtrial.datasets.io.rotation import convert_angles_to_degrees
from synthtrial.datasets.io.scope import ParsedScope, Scope, describe_unreadable_file
from synthtrial.datasets.io.scope_index import ScopeIndex, parse_label_masks
from synthtrial.study.annotations import AnnotationOperation


def parse_scope(scope: Scope, options: ParseOptions) -> ParsedScope:
    """Parses the annotation files of `scope` under `options`, and returns their records by image."""
    spec = options.spec
    parsed = ParsedScope(scope, {image: [] for image in scope.images}, findings=list(scope.findings))
    for file in scope.ignored_files:
        parsed.findings.append(Finding("note", "litter", file, None, "is not part of the data, and is skipped."))
    index = ScopeIndex(scope)
    resolver = ClassNameResolver(scope, spec.names, parsed.findings)
    _parse_label_files(parsed, options, index, resolver)
    if not any(annotations.shapes for annotations in parsed.unmatched) and not any(
        parsed.annotations_by_image.values()
    ):
        for file in scope.nearby_labels:
            _attach_nearby_annotations(parsed, file, options, index)

    pairs: list[tuple[ImageAnnotations, Path | None]] = list(parsed.iter_matches())
    pairs += [(annotations, None) for annotations in parsed.unmatched]
    formats.finalize_annotations(pairs, options)
    records = [annotations for annotations, _ in pairs]
    parsed.findings += yolo.resolve_extra_values(records, spec)
    parsed.findings += convert_angles_to_degrees(records, spec.angle_unit)
    for file, class_names in resolver.names_by_file.items():
        ambiguity = class_names.describe_ambiguity() if class_names else None
        if ambiguity:
            parsed.findings.append(Finding("error", "doubtful_names", file, 1, ambiguity))

    _exclude_unrecorded_images(parsed, spec)
    _exclude_auxiliary_images(parsed)
    if not records and not parsed.has_errors and _should_parse_masks(options):
        _attach_masks(parsed, options)
        _exclude_unrecorded_images(parsed, spec)
    if resolver.unnamed.by_id:
        parsed.has_unnamed_classes = True
        class_ids = format_list(resolver.unnamed.by_id)
        message = f"no class names were found, so the classes are called {class_ids}. Set `names`."
        parsed.findings.append(Finding("warning", "no_class_names", scope.root, None, message))
    return parsed


def _parse_label_files(
    parsed: ParsedScope, options: ParseOptions, index: ImageIndex, resolver: ClassNameResolver
) -> None:
    """Parses the label files of `parsed.scope`, and attaches each record to its image."""
    settings_files = {path for key, path in options.spec.get_paths() if key in ("metadata", "exclude", "manifest")}
    files = [
        file
        for file in dict.fromkeys(parsed.scope.labels)
        if file not in settings_files and not formats.is_companion_file(file)
    ]
    extracted_prefix = f"{options.extraction_directory}/"
    for file in track_progress(files, len(files), "Reading labels"):
        try:
            records = _parse_file(file, options, index, resolver, parsed.scope.descriptions)
        except UnreadableFileError as error:
            parsed.findings.append(describe_unreadable_file(error))
            continue
        if records is None:
            parsed.other_files.append(file)
            continue
        if not records:
            parsed.empty_files.append(file)
        for annotations in records:
            is_extracted = annotations.name.startswith(extracted_prefix) and "/../" not in annotations.name
            images = [Path(annotations.name)] if is_extracted else index.find_by_annotations(annotations)
            _attach_annotations(parsed, annotations, images)


def _parse_file(
    file: Path, options: ParseOptions, index: ImageIndex, resolver: ClassNameResolver, descriptions: Collection[Path]
) -> list[ImageAnnotations] | None:
    """Returns the records of `file`, or None if it is in no annotation format."""
    records = formats.parse_annotation_file(file, options)
    if records is not None or get_suffix(file.name) != ".txt":
        return records
    if options.spec.format not in (None, "yolo"):
        return None
    has_image = index.find_by_annotations(ImageAnnotations("yolo", file, is_per_image_file=True))
    is_label_file = has_image or yolo.has_yolo_rows(file)
    # An empty file declares an image without objects, which `relabel` needs even without a copy of the image.
    is_empty = not is_label_file and file not in descriptions and not read_prefix(file).strip()
    return [yolo.parse_label_file(file, resolver.resolve_names(file.parent))] if is_label_file or is_empty else None


def _attach_annotations(parsed: ParsedScope, annotations: ImageAnnotations, images: list[Path]) -> None:
    if len(images) == 1:
        parsed.annotations_by_image.setdefault(images[0], []).append(annotations)
    elif images:
        message = (
            f"'{annotations.name}' may mean {format_list(images, 3)}. Rename them, or read each directory by its own "
            "path."
        )
        parsed.findings.append(Finding("error", "ambiguous_image", annotations.file, annotations.line, message))
    else:
        parsed.unmatched.append(annotations)


def _attach_nearby_annotations(parsed: ParsedScope, file: Path, options: ParseOptions, index: ImageIndex) -> None:
    """Attaches the records of `file`, which is outside the scope's path, to the images inside that path."""
    try:
        records = formats.parse_annotation_file(file, options) or []
    except UnreadableFileError as error:
        parsed.findings.append(describe_unreadable_file(error))
        return
    root = parsed.scope.root
    split = get_directory_split(root, root)
    matched_count = 0
    for annotations in records:
        if has_split_conflict(split, annotations.split):
            continue
        images = index.find_by_annotations(annotations, strict=True)
        if images:
            _attach_annotations(parsed, annotations, images)
            matched_count += 1
    if matched_count:
        severity: Severity = "note" if matched_count == len(records) else "warning"
        message = f"labels {matched_count} images of {root}, and {len(records) - matched_count} that are not there."
        parsed.findings.append(Finding(severity, "nearby_labels", file, None, message))


def _should_parse_masks(options: ParseOptions) -> bool:
    """Returns whether segmentation masks may serve as the labels of a scope that has no annotation file."""
    spec = options.spec
    needs_labels = options.needs_labels and not _is_missing_label_accepted(spec)
    return spec.format in (None, "masks") and bool(spec.masks or needs_labels)


def _attach_masks(parsed: ParsedScope, options: ParseOptions) -> None:
    pairs = parse_label_masks(parsed, options) or masks.parse_masks(
        parsed.annotations_by_image, parsed.auxiliary_images, options
    )
    for annotations, image in pairs:
        parsed.annotations_by_image[image].append(annotations)


def _is_missing_label_accepted(spec: AnnotationOperation) -> bool:
    """Returns whether `spec` declares that images without annotations show no objects."""
    return "no_labels" in getattr(spec, "accept", ())


def _exclude_unrecorded_images(parsed: ParsedScope, spec: AnnotationOperation) -> None:
    """Removes the images without a record, where the format records empty images too.

    Such an image is a render pass, or its objects are unknown.
    """
    excluded: dict[str, list[Path]] = defaultdict(list)
    for image, kind in list(find_unrecorded_images(parsed.annotations_by_image, parsed.scope.root)):
        if kind != "photo" or not _is_missing_label_accepted(spec):
            excluded[kind].append(image)
            del parsed.annotations_by_image[image]
    parsed.auxiliary_images += excluded["pass"]
    images = excluded["photo"] + excluded["other"]
    if not images:
        return
    names = format_list((image.name for image in images), 3)
    message = f"{len(images)} images have no annotation ({names}), although this tool writes one for empty images too."
    if len(excluded["photo"]) > len(parsed.annotations_by_image):
        hint = "Restore the annotations, read only the annotation file, or set `accept: [no_labels]` if they are empty."
        parsed.findings.append(Finding("error", "no_labels", images[0], None, f"{message} {hint}"))
    else:
        parsed.findings.append(Finding("warning", "unrecorded", images[0], None, f"{message} They are excluded."))


def _exclude_auxiliary_images(parsed: ParsedScope) -> None:
    """Removes depth maps, masks and previews from the images of `parsed`."""
    annotated = {image for image, records in parsed.annotations_by_image.items() if records}
    for image, is_certain in list(find_auxiliary_images(parsed.annotations_by_image, annotated, parsed.scope.root)):
        if is_certain:
            parsed.auxiliary_images.append(image)
            del parsed.annotations_by_image[image]
        else:
            parsed.ambiguous_images.append(image)
    if parsed.auxiliary_images:
        image_count = len(parsed.auxiliary_images)
        message = f"is a mask, a render pass or a preview, and is skipped. In total, {image_count} such images are."
        parsed.findings.append(Finding("note", "side_pictures", parsed.auxiliary_images[0], None, message))
