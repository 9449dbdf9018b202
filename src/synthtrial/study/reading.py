"""Defines the study keys of the operations that read users' files."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from synthtrial.study.annotations import AnnotationOperation
from synthtrial.study.fields import Count, Model, Reference, UniqueList, UserPath

AcceptedFinding = Literal["label_collapse", "no_labels", "transparent", "lookalikes", "outside_paths", "first_frame"]


def _validate_range(limits: tuple[float, float]) -> tuple[float, float]:
    if limits[0] >= limits[1]:
        raise ValueError(f"give [low, high] with low below high, not [{limits[0]:g}, {limits[1]:g}]")
    return limits


def _wrap_number(value: object) -> object:
    return [value] if isinstance(value, int) else value


# Pydantic puts the fields of the last base class first, and an operation's first field is its key.
class _Paths(Model):
    read: UniqueList[UserPath]
    """Directories, annotation files, `data.yaml` files or image lists. Multiple sources are merged by class name."""


class _Annotations(Model):
    relabel: Reference
    """The dataset that provides the images."""
    annotations: UniqueList[UserPath]
    """Directories or annotation files, with or without copies of the images. Every image needs an annotation."""


class Read(AnnotationOperation, _Paths):
    """Reads images and annotations from files."""

    labels: UniqueList[UserPath] = []
    """Directories or files that hold the annotations, if these are not below the paths of `read`."""
    metadata: UserPath | None = None
    """A CSV file with a column of file names or SHA-256 hashes. Its other columns are joined to the images, as text."""
    group: str | None = None
    """The key that groups correlated images: a metadata column, or a regular expression on the file name."""
    exclude: UniqueList[UserPath] = []
    """Directories to exclude, or CSV or text files that list the paths, names or SHA-256 hashes of excluded images."""
    drop_emptied: bool = False
    """Whether to exclude images from which `class_map` drops every box. By default, they remain as negative images."""
    manifest: UserPath | None = None
    """A file that lists the dataset's expected file names, SHA-256 hashes or both. Any difference is an error."""
    licence: str | None = None
    """The dataset's license, which the audit records."""
    source: str | None = None
    """The dataset's provenance, which the audit records."""
    accept: UniqueList[AcceptedFinding] = []
    """The findings that are intended: `label_collapse`; `no_labels`, for unannotated images without objects;
    `transparent`, for the colors stored under transparent pixels; `lookalikes`, for near-duplicates that are
    independent images; `outside_paths`, for annotations that name images outside the dataset's directory;
    `first_frame`, for animated files whose annotations describe their first frame."""
    pixel_range: Annotated[tuple[float, float], AfterValidator(_validate_range)] | None = None
    """The pixel values that map to 0 and 255 in images with more than 8 bits. Default: estimated for the dataset."""
    bands: Annotated[
        list[Count], Field(max_length=3), BeforeValidator(_wrap_number, json_schema_input_type=list[int] | int)
    ] = []
    """The one to three bands, numbered from 1 across channels and pages, that become the channels of each image."""


class Relabel(AnnotationOperation, _Annotations):
    """Replaces the labels of a dataset with those in other annotation files."""

    reference_fields: ClassVar = ("relabel",)

    accept: UniqueList[Literal["label_collapse", "lookalikes"]] = []
    """The findings that are intended, as for `read`."""
