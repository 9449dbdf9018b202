"""The operation `transform` applies geometric and photometric effects to copies of each image."""

from collections.abc import Iterator

import numpy as np

from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.imaging.derive import DerivedImage, create_rng, derive_dataset
from synthtrial.datasets.imaging.effects import EFFECTS, warp_labeled_image
from synthtrial.datasets.imaging.labeled_image import LabeledImage, Row, fit_polygon_to_box
from synthtrial.datasets.imaging.segmentation import segment_objects
from synthtrial.study.derivations import Transform


def build_dataset(spec: Transform, context: Context) -> Dataset:
    """Returns one copy of each image of `spec.transform` for each of `spec.effects`."""
    has_geometric_effect = any(EFFECTS[effect][0] for effect in spec.effects)

    def derive_images(row: Row, source: LabeledImage) -> Iterator[DerivedImage]:
        segmented = {label: polygon for label, polygon, _ in segment_objects(source)} if has_geometric_effect else {}
        polygons = [fit_polygon_to_box(segmented.get(label), label) for label in source.labels]
        for effect in spec.effects:
            rng = create_rng(spec.seed, row, effect)
            matrix_samplers, pixel_steps = EFFECTS[effect]
            image = source
            if matrix_samplers:
                matrices = [sample_matrix(np.array(source.size, float), rng) for sample_matrix in matrix_samplers]
                image = warp_labeled_image(source, polygons, np.linalg.multi_dot([np.eye(3), *matrices]))
            for apply_step in pixel_steps:
                image = apply_step(image, rng)
            yield DerivedImage(image, effect)

    return derive_dataset(context.library[spec.transform], derive_images, context)
