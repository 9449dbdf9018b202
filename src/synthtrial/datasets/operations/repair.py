"""The operation `repair` reduces the sim-to-real domain gap of a synthetic dataset."""

from dataclasses import replace

from synthtrial.core.errors import join_with_and
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.repairs.output import create_pipeline, repair_dataset
from synthtrial.study.repairs import FACTORS, Repair


def build_dataset(spec: Repair, context: Context) -> Dataset:
    """Returns `spec.repair` with `spec.factors`, or all factors that have a gap, matched to `spec.toward`."""
    source = context.library[spec.repair]
    pipeline = create_pipeline(spec, context)
    chain = pipeline.select_chain(spec.factors or FACTORS, spec.factors or ())
    if chain:
        dataset = repair_dataset(source, pipeline, [chain], context)
        message = f"is '{spec.repair}' with {join_with_and(chain)} repaired."
    else:
        dataset = Dataset(source.images, source.boxes)
        message = f"is '{spec.repair}' unchanged, since that does not measurably differ from '{spec.toward}'."
    finding = Finding("note", "repairs", None, None, message, dataset=context.name)
    return replace(dataset, findings=(*dataset.findings, finding))
