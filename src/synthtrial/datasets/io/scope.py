"""The files that one path of a `read` refers to, before and after their annotations are parsed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.file_parsers import UnreadableFileError
from synthtrial.datasets.io.image_annotations import ImageAnnotations
from synthtrial.datasets.io.naming import LABEL_SUFFIXES, get_suffix, is_image


@dataclass
class Scope:
    """One directory, image list or annotation file, and the files that belong to it."""

    root: Path
    images: list[Path] = field(default_factory=list)  # in the dataset, annotated or not
    candidates: list[Path] = field(default_factory=list)  # in the dataset only if an annotation names them
    labels: list[Path] = field(default_factory=list)
    nearby_labels: list[Path] = field(default_factory=list)  # outside the path, and possibly for other images
    descriptions: list[Path] = field(default_factory=list)  # class lists, licenses and `data.yaml` files
    ignored_files: list[Path] = field(default_factory=list)
    companions: list[Path] = field(default_factory=list)  # may be opened to parse a label file beside them
    findings: list[Finding] = field(default_factory=list)
    list_files: list[Path] = field(default_factory=list)  # the `data.yaml` and the image list that select the images
    split: str | None = None  # as `list_files` name it
    is_list: bool = False
    split_tables: list[Path] = field(default_factory=list)  # the `metadata` file, which may have a column of splits
    excluded_images: list[Path] = field(default_factory=list)  # below a directory of `exclude`
    label_roots: list[Path] = field(default_factory=list)  # the directories of `labels`, or of its files
    mask_images: list[Path] = field(default_factory=list)  # the images below `label_roots`
    fallback_descriptions: list[Path] = field(default_factory=list)  # name the classes if no file above the labels does

    def iter_files(self) -> Iterator[Path]:
        """Yields every file on which the dataset may depend."""
        yield from self.images
        yield from self.candidates
        yield from self.labels
        yield from self.nearby_labels
        yield from self.descriptions
        yield from self.list_files
        yield from self.companions
        yield from self.mask_images
        yield from self.fallback_descriptions
        for file in self.ignored_files:
            if is_image(file.name) or get_suffix(file.name) in LABEL_SUFFIXES:
                yield file


@dataclass
class ParsedScope:
    """A scope whose annotation files are parsed and matched to its images."""

    scope: Scope
    # An image without labels has an empty list.
    annotations_by_image: dict[Path, list[ImageAnnotations]] = field(default_factory=dict)
    unmatched: list[ImageAnnotations] = field(default_factory=list)  # annotations whose image was not found
    other_files: list[Path] = field(default_factory=list)  # contain no annotations
    empty_files: list[Path] = field(default_factory=list)  # are in an annotation format, and name no image
    findings: list[Finding] = field(default_factory=list)
    has_unnamed_classes: bool = False
    auxiliary_images: list[Path] = field(default_factory=list)  # masks, render passes and previews
    ambiguous_images: list[Path] = field(default_factory=list)  # are unannotated, and named after an annotated image

    @property
    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    def iter_matches(self) -> Iterator[tuple[ImageAnnotations, Path]]:
        """Yields each annotation record that has an image, with that image."""
        for image, records in self.annotations_by_image.items():
            for annotations in records:
                yield annotations, image


def describe_unreadable_file(error: UnreadableFileError) -> Finding:
    """Returns `error` as a finding."""
    return Finding("error", "unreadable_file", error.file, error.line, error.reason)
