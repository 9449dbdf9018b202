"""Matches annotations to images under the settings `labels` and `exclude`."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from synthtrial.core.errors import format_list
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.formats import masks
from synthtrial.datasets.io.image_annotations import ImageAnnotations, ParseOptions
from synthtrial.datasets.io.image_index import ImageIndex, resolve_path
from synthtrial.datasets.io.naming import get_directory_key
from synthtrial.datasets.io.scope import ParsedScope, Scope
from synthtrial.datasets.io.scope_options import get_image_root


class ScopeIndex(ImageIndex):
    """The images of a scope. A file of `labels` is looked up as if its directory were that of the images."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.images + scope.candidates)
        self.excluded_images = set(scope.excluded_images)
        self.label_roots = scope.label_roots
        self.image_root = get_image_root(scope) if scope.label_roots else scope.root
        self.image_directories = (
            {get_directory_key(image.parent) for image in self.images} if scope.label_roots else set()
        )
        label_directories = (
            {self._move_to_image_root(file).parent for file in scope.labels} if scope.label_roots else set()
        )
        shared_directories = self.image_directories.intersection(map(get_directory_key, label_directories))
        self.has_corresponding_subdirectories = bool(shared_directories - {get_directory_key(self.image_root)})

    def find_by_annotations(self, annotations: ImageAnnotations, strict: bool = False) -> list[Path]:
        """Returns the images that `annotations` may describe. An excluded image counts only if no other matches."""
        images = (
            self._match_relocated(annotations) if self.label_roots else super().find_by_annotations(annotations, strict)
        )
        return [image for image in images if image not in self.excluded_images] or images[:1]

    def _move_to_image_root(self, file: Path) -> Path:
        root = next((root for root in self.label_roots if file.is_relative_to(root)), None)
        return self.image_root / file.relative_to(root) if root else file

    def _match_relocated(self, annotations: ImageAnnotations) -> list[Path]:
        if annotations.candidate_paths:
            images = super().find_by_annotations(annotations)
            if images:
                return images
        if not annotations.is_per_image_file:
            path = resolve_path(annotations.file.parent, annotations.name)
            if path in self.images:
                return [path]
        file = self._move_to_image_root(annotations.file)
        # Where the subdirectories correspond, `labels/c/1.txt` does not describe `images/a/1.jpg`.
        is_orphan = (
            self.has_corresponding_subdirectories
            and file.parent != self.image_root
            and get_directory_key(file.parent) not in self.image_directories
        )
        if is_orphan and annotations.is_per_image_file:
            return []
        images = super().find_by_annotations(replace(annotations, file=file))
        if images or (annotations.candidate_paths and is_orphan):
            return images
        if annotations.candidate_paths:
            names = (
                os.path.relpath(resolve_path(file.parent, path), self.image_root)
                for path in annotations.candidate_paths
            )
            return next(filter(None, (self.find_by_name(name, self.image_root) for name in names)), [])
        is_flat = (
            annotations.is_per_image_file
            and file.parent == self.image_root
            and not self.has_corresponding_subdirectories
        )
        return self.find_by_name(annotations.name, self.image_root) if is_flat else []


def parse_label_masks(parsed: ParsedScope, options: ParseOptions) -> list[tuple[ImageAnnotations, Path]]:
    """Returns the annotations of each image of `parsed` that has a mask below a directory of `labels`."""
    scope = parsed.scope
    if not scope.mask_images:
        return []
    image_root = get_image_root(scope)
    images = {
        root / image.relative_to(image_root): image
        for root in scope.label_roots
        for image in parsed.annotations_by_image
        if image.is_relative_to(image_root)
    }
    is_declared = bool(options.spec.masks or options.spec.format == "masks")
    return [
        (annotations, images[path])
        for annotations, path in masks.parse_masks(images, scope.mask_images, options, is_declared)
    ]


def check_label_pairing(parsed_scopes: Sequence[ParsedScope]) -> Iterator[Finding]:
    """Yields findings on the annotations of `labels` that match no image, or one in several of `parsed_scopes`."""
    parsed_scopes = [parsed for parsed in parsed_scopes if parsed.scope.label_roots]
    matches: dict[tuple[Path, str, object], set[Path]] = defaultdict(set)
    for parsed in parsed_scopes:
        for annotations, image in parsed.iter_matches():
            matches[_get_record_key(annotations)].add(image)
    for (file, name, _), images in matches.items():
        if len(images) > 1:
            candidates = format_list(sorted(images), 3)
            message = f"'{name}' may mean {candidates}. Give `labels` one path for each path of `read`."
            yield Finding("error", "ambiguous_image", file, None, message)
    keys = (_get_record_key(annotations) for parsed in parsed_scopes for annotations in parsed.unmatched)
    unmatched = [key for key in dict.fromkeys(keys) if key not in matches]
    if unmatched:
        names = format_list((name for _, name, _ in unmatched), 3)
        message = f"`labels` has annotations of {len(unmatched)} images that are not in `read` ({names})."
        yield Finding("warning" if matches else "error", "missing_image", unmatched[0][0], None, message)


def _get_record_key(annotations: ImageAnnotations) -> tuple[Path, str, object]:
    """Returns a key that identifies a record across the scopes that have each parsed its file."""
    return annotations.file, annotations.name, annotations.source_id or annotations.line
