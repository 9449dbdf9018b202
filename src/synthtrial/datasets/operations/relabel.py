"""The operation `relabel` gives the images of a dataset labels from other annotation files."""

from pathlib import Path

import polars as pl

from synthtrial.core.errors import UserError, format_list
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset, get_pixel_path
from synthtrial.datasets.findings import Finding, finalize_findings
from synthtrial.datasets.io.annotation_matching import match_annotations
from synthtrial.datasets.io.box_table import BoxTableBuilder, get_format_rank
from synthtrial.datasets.io.conversion import describe_blank_image
from synthtrial.datasets.io.image_annotations import ParseOptions
from synthtrial.datasets.io.image_files import inspect_images
from synthtrial.datasets.io.layout import discover_scopes
from synthtrial.datasets.io.scope_parsing import parse_scope
from synthtrial.study.reading import Relabel


def build_dataset(spec: Relabel, context: Context) -> Dataset:
    """Returns the images of `spec.relabel` with the labels in `spec.annotations`, which must cover every image."""
    source = context.library[spec.relabel]
    options = ParseOptions(spec, context.directory.absolute() / "unpacked")
    parsed_scopes = [parse_scope(scope, options) for path in spec.annotations for scope in discover_scopes(path, spec)]
    findings = []
    copy_paths = []
    for parsed in parsed_scopes:
        findings += parsed.findings
        copy_paths += [path for path, records in parsed.annotations_by_image.items() if records]
    copies = inspect_images(copy_paths, context.threads, context.library.cache)
    pairs_by_row = match_annotations(source, parsed_scopes, copies, findings)
    annotation_paths = format_list(spec.annotations)
    if not pairs_by_row and not any(finding.severity == "error" for finding in findings):
        raise UserError(
            f"{annotation_paths}: no annotation there is for an image of '{spec.relabel}', such as "
            f"{Path(source.images['path'][0]).name}. Correct the path, or restore the file names."
        )

    all_records = (annotations for pairs in pairs_by_row.values() for annotations, _ in pairs)
    box_builder = BoxTableBuilder(spec, context.classes, findings, all_records)
    source_ids = []
    categories = []
    for row, (image_id, path) in enumerate(source.images.select("image_id", "path").iter_rows()):
        pairs = sorted(pairs_by_row.get(row, []), key=lambda pair: get_format_rank(pair[0]))
        if pairs:
            box_builder.add_image(image_id, pairs)
        else:
            message = f"has no annotation in {annotation_paths}. Label it, with an empty file if it shows no objects."
            findings.append(Finding("error", "no_annotation", Path(path), None, message))
        annotations = pairs[0][0] if pairs else None
        source_ids.append(None if annotations is None or annotations.source_id is None else str(annotations.source_id))
        categories.append(box_builder.serialize_categories(annotations.categories if annotations else None))
    # Whether near-duplicates show one scene depends on their labels, so units are assigned again.
    images = source.images.drop("unit", "tied_by", "unlabelled").with_columns(
        source_id=pl.Series(source_ids, dtype=pl.String), categories=pl.Series(categories, dtype=pl.String)
    )
    boxes = box_builder.build_table()
    findings += _reject_blank_images(source, boxes, context)
    return Dataset.from_tables(images, boxes, finalize_findings(findings, context.name))


def _reject_blank_images(source: Dataset, boxes: pl.DataFrame, context: Context) -> list[Finding]:
    """Returns an error for each blank image that has one of the new `boxes`. `read` accepted it without boxes."""
    images = source.images.join(boxes, on="image_id", how="semi", maintain_order="left").rows(named=True)
    paths = [Path(get_pixel_path(image)) for image in images]
    files = inspect_images(paths, context.threads, context.library.cache)
    return [
        describe_blank_image(Path(image["path"]), image["pixel_range"])
        for path, image in zip(paths, images, strict=True)
        if files[path].is_blank and not files[path].is_transparent
    ]
