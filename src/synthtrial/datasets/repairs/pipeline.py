"""Measures a synthetic dataset against real images, and fits and applies chains of repairs."""

from collections.abc import Collection
from functools import cache, lru_cache

import numpy as np

from synthtrial.core.files import require_unchanged
from synthtrial.core.geometry import compute_fitted_size, fit_longer_side
from synthtrial.core.pixels import load_rgb
from synthtrial.core.threads import iter_in_threads, map_in_threads
from synthtrial.datasets.dataset import Dataset, get_pixel_path
from synthtrial.datasets.imaging.derive import create_rng, list_rows_with_boxes
from synthtrial.datasets.imaging.labeled_image import Label, LabeledImage, Row
from synthtrial.datasets.repairs.factor import RepairStep, Sample, SampleSet
from synthtrial.datasets.repairs.gaps import Gap, measure_gaps
from synthtrial.datasets.repairs.registry import FACTORS_BY_NAME, get_step_fitter
from synthtrial.study.repairs import REPAIR_ORDER, Chain, get_step_factor

SAMPLE_SET_BYTES = 120_000_000
MIN_SAMPLE_COUNT = 32
MAX_SAMPLE_COUNT = 256
MAX_LAYOUT_COUNT = 4000


class RepairPipeline:
    """Fits each repair of a chain to the output of the repairs before it. All images have the network's input size.

    Attributes:
        synthetic: The sample set of the synthetic dataset, without repairs.
        real: The sample set of the real dataset.
        get_gaps: The cached `_measure_gaps`.
        get_step: The cached `_fit_step`.
        get_sample_set: `_build_sample_set`, with the last two results cached.
    """

    def __init__(self, synthetic: Dataset, real: Dataset, imgsz: int, seed: int, threads: int) -> None:
        """Loads a sample set of each dataset.

        Args:
            synthetic: The dataset to repair.
            real: The real training images to fit the repairs to.
            imgsz: The longer side of the network's input. It is limited to the longest side of any image.
            seed: The seed of the repairs' random generators.
            threads: The number of worker threads.
        """
        self.seed = seed
        self.threads = threads
        longest_side = max(dataset.images["width", "height"].to_numpy().max() for dataset in (synthetic, real))
        self.image_size = min(imgsz, longest_side)
        self.classes = sorted({*synthetic.objects["class"], *real.objects["class"]})
        self.real = self._load_sample_set(real)
        self.synthetic = self._load_sample_set(synthetic)
        self.get_gaps = cache(self._measure_gaps)
        self.get_step = cache(self._fit_step)
        self.get_sample_set = lru_cache(2)(self._build_sample_set)

    def find_factors_without_gap(self, factors: Collection[str]) -> list[str]:
        """Returns those of `factors` in which the unrepaired synthetic set has no significant gap."""
        return [factor for factor in factors if not self._has_gap((), factor)]

    def select_chain(self, step_names: Collection[str], required_factors: Collection[str] = ()) -> Chain:
        """Returns `step_names` in `REPAIR_ORDER`, without the steps whose factor has no gap after the earlier steps.

        The steps of `required_factors` are always included.
        """
        chain: Chain = ()
        for step_name in sorted(step_names, key=lambda name: REPAIR_ORDER.index(get_step_factor(name))):
            factor = get_step_factor(step_name)
            if factor in required_factors or self._has_gap(chain, factor):
                chain = (*chain, step_name)
                self.get_step(chain)  # This fits the step before several threads request it.
        return chain

    def load_sample(self, row: Row) -> Sample:
        """Returns the image of `row`, which is from `list_rows_with_boxes`, at the network's input size."""
        path = require_unchanged(get_pixel_path(row), row["converted_sha256"] or row["sha256"])
        pixels = fit_longer_side(load_rgb(path), self.image_size)
        return Sample(_attach_labels(pixels, row), row)

    def apply_last_step(self, chain: Chain, sample: Sample, index: int = 0) -> list[Sample]:
        """Returns the output of the last step of `chain` for `sample`.

        `index` gives the samples of one source image different random streams.
        """
        rng = create_rng(self.seed, sample.source_row, f"{get_step_factor(chain[-1])} {index}")
        return self.get_step(chain)(sample, rng)

    def _has_gap(self, chain: Chain, factor: str) -> bool:
        return any(gap.differs for gap in self.get_gaps(chain, factor))

    def _measure_gaps(self, chain: Chain, factor: str) -> list[Gap]:
        """Returns the gaps in `factor` that remain after `chain`."""
        return measure_gaps(FACTORS_BY_NAME[factor], self.get_sample_set(chain), self.real)

    def _fit_step(self, chain: Chain) -> RepairStep:
        """Returns the last step of `chain`, fitted to the output of the earlier steps."""
        return get_step_fitter(chain[-1])(self.get_sample_set(chain[:-1]), self.real)

    def _build_sample_set(self, chain: Chain) -> SampleSet:
        """Returns the synthetic sample set after `chain`."""
        if not chain:
            return self.synthetic
        self.get_step(chain)  # This fits the step before several threads request it.
        inputs = self.get_sample_set(chain[:-1]).samples
        samples = []
        for outputs in iter_in_threads(lambda sample: self.apply_last_step(chain, sample), inputs, self.threads):
            # One crop of each image is retained, to bound the memory. The repeats of `classes` share their pixels.
            samples += outputs if chain[-1] == "classes" else outputs[:1]
        return SampleSet(samples, self.classes, self.threads)

    def _load_sample_set(self, dataset: Dataset) -> SampleSet:
        """Returns the first images of `dataset` in SHA-256 order, which is pseudorandom and independent of names."""
        images = dataset.images.sort("sha256", "image_id").head(MAX_LAYOUT_COUNT)
        rows = list_rows_with_boxes(dataset.with_images(images))
        sample_count = int(np.clip(SAMPLE_SET_BYTES / (3 * self.image_size**2), MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT))
        samples = map_in_threads(self.load_sample, rows[:sample_count], self.threads)
        label_only_images = []
        for row in rows:
            width, height = compute_fitted_size(row["width"], row["height"], self.image_size)
            label_only_images.append(_attach_labels(np.broadcast_to(np.uint8(0), (height, width, 3)), row))
        return SampleSet(samples, self.classes, self.threads, label_only_images)


def _attach_labels(pixels: np.ndarray, row: Row) -> LabeledImage:
    labels = [Label.from_row(box, (pixels.shape[1], pixels.shape[0])) for box in row["labels"]]
    return LabeledImage(pixels, sorted(labels, key=lambda label: (*label.xyxy, str(label.name))))
