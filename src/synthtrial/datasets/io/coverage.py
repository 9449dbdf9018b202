"""Reports images that have no annotations, and annotations that have no image."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from synthtrial.core.errors import format_list
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.class_names import is_data_yaml
from synthtrial.datasets.io.image_annotations import ImageAnnotations
from synthtrial.datasets.io.image_index import resolve_path
from synthtrial.datasets.io.label_search import suggest_label_path
from synthtrial.datasets.io.naming import LABEL_WORDS, get_dataset_root, get_image_stem, get_suffix, split_words
from synthtrial.datasets.io.scope import ParsedScope
from synthtrial.study.reading import Read

MAX_TOLERATED_UNLABELED_COUNT = 10
NO_OBJECTS_HINT = (
    "If they show no objects, give each an empty label file, or set `accept: [no_labels]` in their `read` "
    "(`--accept no_labels` for `synthtrial audit`)."
)


def get_missing_image_path(annotations: ImageAnnotations) -> Path:
    """Returns a placeholder path for the missing image of `annotations`, by which `exclude` can name it."""
    return resolve_path(annotations.file.parent, f"{get_image_stem(annotations.name)}.jpg")


def check_unmatched_annotations(parsed: ParsedScope, excluded: Collection[Path]) -> Iterator[Finding]:
    """Yields findings on the records of `parsed` whose image is missing and not among `excluded`."""
    empty_records = []
    for annotations in parsed.unmatched:
        if parsed.scope.label_roots and annotations.name:  # `check_label_pairing` compares these across all paths.
            continue
        if get_missing_image_path(annotations) in excluded:
            continue
        # Some records exist whether or not their image does, such as that of each frame of a video.
        is_implicit = annotations.is_per_image_file or annotations.candidate_paths or annotations.is_unlabeled
        if is_implicit and not annotations.shapes and not annotations.findings:
            empty_records.append(annotations)
        else:
            message = _describe_missing_image(annotations, get_dataset_root(parsed.scope.root))
            yield Finding("error", "missing_image", annotations.file, annotations.line, message)
    for annotations in empty_records:
        subject = "" if annotations.is_per_image_file else f"'{annotations.name}' "
        message = f"{subject}has no boxes and no image, and is skipped."
        yield Finding("warning", "missing_image", annotations.file, None, message)
    yield from _check_unlisted_images(parsed)


def _describe_missing_image(annotations: ImageAnnotations, dataset_root: Path) -> str:
    if not annotations.name:
        return "an entry has no image name. Give it one."
    message = f"there is no image for '{annotations.name}'. Restore the image, or `exclude` that name."
    path_text = annotations.candidate_paths[0] if annotations.candidate_paths else annotations.image or ""
    if not annotations.is_renamed and not resolve_path(annotations.file.parent, path_text).is_relative_to(dataset_root):
        message += (
            " Its path lies outside the dataset. Give the images as `read` and the annotations as `labels`, or "
            "set `accept: [outside_paths]`."
        )
    return message


def _check_unlisted_images(parsed: ParsedScope) -> Iterator[Finding]:
    """Yields a warning if an annotation file names only some of the images in their directories."""
    directories = {image.parent for image in parsed.annotations_by_image}
    handled = {*parsed.annotations_by_image, *parsed.scope.excluded_images}
    names = [path.name for path in parsed.scope.candidates if path.parent in directories and path not in handled]
    if names and not any(annotations.is_generated for annotations, _ in parsed.iter_matches()):
        message = f"does not name {len(names)} images beside its own ({format_list(names, 3)}). They are excluded."
        yield Finding("warning", "unlisted_images", parsed.scope.labels[0], None, message)


def check_labels_exist(path: Path, parsed_scopes: list[ParsedScope], spec: Read) -> Iterator[Finding]:
    """Yields an error if `parsed_scopes`, those of `path`, have no labels, and `spec` does not accept that."""
    if spec.format == "images" or "no_labels" in spec.accept:
        return
    records = [annotations for parsed in parsed_scopes for annotations, _ in parsed.iter_matches()]
    if not records:
        images = [image for parsed in parsed_scopes for image in parsed.annotations_by_image]
        hint = _suggest_label_fix(path, parsed_scopes, images, spec)
        message = f"no labels were found for any of its {len(images)} images. {hint} {NO_OBJECTS_HINT}"
        yield Finding("error", "no_labels", path, None, message)
    elif all(annotations.categories == {} and annotations.format == "coco" for annotations in records):
        message = (
            "has no categories and no annotations. BlenderProc writes this for objects without a `category_id`. "
            f"Write the labels again. {NO_OBJECTS_HINT}"
        )
        yield Finding("error", "no_labels", records[0].file, None, message)
    elif all(annotations.is_generated and not annotations.shapes for annotations in records):
        message = (
            "contains no 2D box, and neither do the other files. Label the objects in the generator, and have it "
            f"write bounding boxes. {NO_OBJECTS_HINT}"
        )
        yield Finding("error", "no_labels", records[0].file, None, message)


def _suggest_label_fix(path: Path, parsed_scopes: list[ParsedScope], images: list[Path], spec: Read) -> str:
    masks = [image for parsed in parsed_scopes for image in parsed.auxiliary_images]
    if masks:
        return f"{masks[0]} is a render pass, or a mask that is named after no image. Write the dataset with boxes."
    if spec.labels:
        return f"No annotation in `labels` ({format_list(spec.labels, 3)}) matches them. Correct that path."
    label_path = suggest_label_path(parsed_scopes[0].scope.root, images)
    return _format_label_hint(label_path, path) if label_path else "Add their labels, or correct the path."


def _format_label_hint(label_path: Path, read_path: Path) -> str:
    """Returns how to read `label_path`. It never suggests a common parent, which may contain other images too."""
    if label_path.is_relative_to(read_path):
        return f"They seem to be in {label_path}, in an unsupported format. Convert them to COCO or YOLO."
    argument = shlex.quote(f"labels={label_path}")
    return (
        f"They seem to be in {label_path}. Add `labels: {label_path}` to their `read` (`--set {argument}` for "
        "`synthtrial audit`)."
    )


def check_unlabeled_images(parsed: ParsedScope, splits: dict[Path, str | None], spec: Read) -> Iterator[Finding]:
    """Yields findings on the images of `parsed` that have no annotations. `splits` has the images that are retained.

    Such an image counts as empty, unless most of its split, or of its directory, has no annotations either.
    """
    if spec.format == "images":
        return
    # Another error, such as a truncated annotation file, explains the missing labels better.
    is_explained = "no_labels" in spec.accept or parsed.has_errors
    ambiguous_images = [image for image in parsed.ambiguous_images if image in splits]
    if ambiguous_images and not is_explained:
        message = (
            f"is one of {len(ambiguous_images)} images without annotations that are each named after an annotated "
            f"one, as masks, previews and augmented copies are. `exclude` them. {NO_OBJECTS_HINT}"
        )
        yield Finding("error", "side_pictures", ambiguous_images[0], None, message)

    subsets: dict[tuple[str | None, Path | None], list[Path]] = defaultdict(list)  # by split, or else by directory
    for image in parsed.annotations_by_image:
        if image in splits:
            subsets[splits[image], None if splits[image] else image.parent].append(image)
    has_annotations = any(parsed.annotations_by_image.values())
    scope_evidence = _find_label_evidence(parsed, spec)
    for (split, _), images in subsets.items():
        unlabeled = [image for image in images if not parsed.annotations_by_image[image]]
        evidence = None  # that the labels exist somewhere
        if len(unlabeled) < len(images):
            message = "has no annotation, and counts as an image without objects."
            yield from (Finding("warning", "no_annotation", image, None, message) for image in unlabeled)
            if len(unlabeled) > max(MAX_TOLERATED_UNLABELED_COUNT, len(images) / 2):
                evidence = "the others have them"
        elif not has_annotations:
            evidence = scope_evidence
        elif split:
            evidence = "other images have them"
        summary = f"no labels were found for {len(unlabeled)} of the {len(images)} images"
        if split:
            summary += f" of the split '{split}'"
        if evidence and not is_explained:
            message = f"{summary}, though {evidence}. Restore the labels. {NO_OBJECTS_HINT}"
            yield Finding("error", "no_labels", unlabeled[0].parent, None, message)
        elif len(unlabeled) == len(images):
            message = f"{summary}. They count as images without objects."
            yield Finding("warning", "no_labels", unlabeled[0].parent, None, message)


def _find_label_evidence(parsed: ParsedScope, spec: Read) -> str | None:
    """Returns a reason to believe that `parsed` should have labels although none matched, or None."""
    if spec.format:
        return f"`format` is {spec.format}"
    annotation_files = [annotations.file for annotations in parsed.unmatched if annotations.shapes] + parsed.empty_files
    if annotation_files:
        return f"{annotation_files[0]} is an annotation file"
    for file in parsed.scope.descriptions:
        if is_data_yaml(file):
            return f"there is {file}"
    for file in parsed.other_files:
        has_label_name = set(split_words(f"{file.parent.name} {file.stem}")) & LABEL_WORDS
        is_only_document = (
            len(parsed.other_files) == 1
            and get_suffix(file.name) in (".json", ".xml")
            and file not in parsed.scope.descriptions
        )
        if has_label_name or is_only_document:
            return f"there is {file}, which is in no format that can be read"
    return None
