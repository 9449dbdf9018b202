"""Applies chains of repairs to an entire dataset."""

from collections.abc import Sequence
from functools import cache

from synthtrial.core.errors import UserError
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.imaging.derive import DerivedImage, OutputRows, build_derived_dataset, save_derived_image
from synthtrial.datasets.imaging.labeled_image import Row
from synthtrial.datasets.repairs.factor import Sample
from synthtrial.datasets.repairs.pipeline import RepairPipeline
from synthtrial.study.repairs import Chain, RepairOperation, format_chain


def create_pipeline(spec: RepairOperation, context: Context) -> RepairPipeline:
    """Returns the pipeline for the synthetic and the real dataset that `spec` names in `context`.

    Raises:
        UserError: One of the datasets has no boxes.
    """
    datasets = []
    for _, reference in spec.get_references():
        dataset = context.library[reference]
        if dataset.objects.is_empty():
            raise UserError(f"'{reference}' has no boxes, and repairs compare labeled objects.")
        datasets.append(dataset)
    synthetic, real = datasets
    return RepairPipeline(synthetic, real, spec.imgsz, spec.seed, context.threads)


def repair_dataset(
    source: Dataset, pipeline: RepairPipeline, chains: Sequence[Chain], context: Context, as_splits: bool = False
) -> Dataset:
    """Saves the result of each chain for each source image, and returns the results as one dataset.

    Args:
        source: The synthetic dataset.
        pipeline: Fits and applies the repairs.
        chains: The chains of repairs. A prefix that several chains have in common is computed once.
        context: The context of the calling operation.
        as_splits: Whether the output of each chain is a split that is named after the chain.
    """

    def generate_rows(source_row: Row) -> list[OutputRows]:
        @cache
        def apply_chain(chain: Chain) -> list[Sample]:
            if not chain:
                return [pipeline.load_sample(source_row)]
            samples = []
            for index, sample in enumerate(apply_chain(chain[:-1])):
                samples += pipeline.apply_last_step(chain, sample, index)
            return samples

        outputs: list[OutputRows] = []
        for chain in chains:
            chain_name = format_chain(chain)
            for index, sample in enumerate(apply_chain(chain)):
                stem = source_row["stem"]
                if index:
                    stem += f"-r{index}"
                derived = DerivedImage(sample.image, chain_name, sample.parents, sample.has_new_pixels)
                row, boxes = save_derived_image(source_row | {"stem": stem}, derived, context)
                if as_splits:
                    row["split"] = chain_name
                outputs.append((row, boxes))
        # The recursive closure is a reference cycle, which would retain its images until a garbage collection.
        apply_chain.cache_clear()
        return outputs

    return build_derived_dataset(source, generate_rows, context)
