"""Defines the study keys that control how annotation files are parsed."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from synthtrial.core.class_matching import normalize_class_name
from synthtrial.study.annotation_formats import Format
from synthtrial.study.operation import Operation

BoxFormat = Literal["xywh", "xyxy", "cxcywh"]
AngleUnit = Literal["degrees", "radians", "none"]


class AnnotationOperation(Operation):
    """Holds the keys of an operation that parses annotation files."""

    heavy: ClassVar = True
    finds_units: ClassVar = True

    class_map: dict[str, str | None] = {}
    """The new name of each class. `null` drops a class, and the key `*` matches all classes that are not listed."""
    format: Format | None = None
    """The only annotation format to read. `images` reads no annotations. By default, every format is detected."""
    names: list[str] | None = None
    """The class names of YOLO or Hugging Face ids 0, 1, 2 and so on, instead of those in the dataset's files."""
    pixels_of: Literal["image", "annotation"] | None = None
    """The image size that coordinates refer to, where the size in an annotation differs from that of the image file."""
    box_format: BoxFormat | None = None
    """The coordinate format of Hugging Face or COCO bounding boxes. `cxcywh` also declares that YOLO rows hold no
    polygons."""
    angle_unit: AngleUnit | None = None
    """The unit of box angles, where the files do not define it. With `none`, such values do not rotate the boxes."""
    crowd_masks: Literal["objects", "ignored"] | None = None
    """The meaning of COCO run-length masks with `iscrowd`. Default: objects in CVAT's exports, else ignored regions."""
    boxes: Literal["visible", "whole"] | None = None
    """The bounding boxes to read where a generator writes both modal (`visible`) and amodal (`whole`) ones. Default:
    `visible` for Replicator, and `whole` for BOP."""
    masks: Literal["instances", "classes"] | None = None
    """The meaning of the pixel values in segmentation masks. With `classes`, each connected component is an object."""
    min_visibility: Annotated[float, Field(ge=0, le=1)] | None = None
    """The visible fraction below which an object becomes an ignored region. Default: 0.1 for BOP, else 0."""

    @property
    def allows_outside_paths(self) -> bool:
        """Whether annotations may name images outside the dataset's directory."""
        return "outside_paths" in getattr(self, "accept", ())

    @field_validator("class_map")
    @classmethod
    def _validate_class_map(cls, class_map: dict[str, str | None]) -> dict[str, str | None]:
        targets: dict[str, str | None] = {}
        for name, target in class_map.items():
            if targets.setdefault(normalize_class_name(name), target) != target:
                raise ValueError(f"'{name}' is mapped twice")
        return class_map
