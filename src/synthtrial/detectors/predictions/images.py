"""Resolves the `image_id` of each entry to an image of the dataset."""

from collections import defaultdict
from pathlib import PurePosixPath

import polars as pl

from synthtrial.core.errors import UserError, format_list
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.io.naming import split_path
from synthtrial.detectors.predictions.boxes import add_normalized_boxes, is_clearly_greater, match_objects
from synthtrial.detectors.predictions.options import ImageIds

ImageMatches = dict[str, list[int]]  # for each id in the file, the row indices of the images that it matches


def resolve_images(entries: pl.DataFrame, dataset: Dataset, id_type: ImageIds | None) -> pl.DataFrame:
    """Returns `entries` with the `image_id`, `width`, `height` and `categories` of their images in `dataset`.

    A file uses either annotation ids or file names throughout. If `id_type` is None, it is inferred.
    """
    if id_type != "ids" and not entries["file_name"].has_nulls():
        entries = entries.with_columns(written_id="file_name", is_number=False)
        id_type = "names"
    candidates = _match_image_ids(dict(entries.select("written_id", "is_number").unique().iter_rows()), dataset)
    if id_type:
        candidates = {id_type: candidates[id_type]}
    valid = {name: matches for name, matches in candidates.items() if _is_unambiguous(matches)}
    if not valid:
        closest = max(candidates.values(), key=lambda matches: sum(map(bool, matches.values())))
        raise UserError(_describe_mismatch(closest))
    tables = {name: _join_images(entries, matches, dataset) for name, matches in valid.items()}
    if len(valid) == 1 or valid["ids"] == valid["names"]:
        return next(iter(tables.values()))

    match_counts = {
        name: len(match_objects(add_normalized_boxes(table.drop_nulls("category")), dataset))
        for name, table in tables.items()
    }
    best = max(match_counts, key=match_counts.__getitem__)
    # Detections that match no object score 0 under either interpretation.
    if not match_counts[best] or is_clearly_greater(match_counts[best], min(match_counts.values())):
        return tables[best]
    raise UserError(
        "its image_ids match both the annotation file's ids and the image file names, which identify different images. "
        f"The boxes do not resolve this: they match {match_counts['ids']} objects by id and {match_counts['names']} by "
        "name. Set `image_ids: ids` or `image_ids: names` in the detector."
    )


def _is_unambiguous(matches: ImageMatches) -> bool:
    return all(len(row_indices) == 1 for row_indices in matches.values())


def _join_images(entries: pl.DataFrame, matches: ImageMatches, dataset: Dataset) -> pl.DataFrame:
    row_by_id = {written_id: row_indices[0] for written_id, row_indices in matches.items()}
    images = dataset.images.select("image_id", "width", "height", "categories")
    return entries.hstack(images[entries["written_id"].replace_strict(row_by_id)])


def _match_image_ids(is_number: dict[str, bool], dataset: Dataset) -> dict[ImageIds, ImageMatches]:
    """Matches the keys of `is_number`, which tells whether the file has each as a JSON number, in both ways."""
    rows_by_id = defaultdict(list)
    rows_by_name = defaultdict(list)
    rows_by_number = defaultdict(list)
    for row, (image_id, path, source_id) in enumerate(dataset.images.select("image_id", "path", "source_id").rows()):
        file = PurePosixPath(path)
        rows_by_id[source_id].append(row)
        for name in {file.stem, file.name, image_id}:
            rows_by_name[name].append(row)
        if file.stem.isdecimal():  # Ultralytics writes the stem 000123 as the number 123.
            rows_by_number[file.stem.lstrip("0") or "0"].append(row)
    paths = dataset.images["path"].to_list()

    def match_name(written_id: str) -> list[int]:
        if is_number[written_id] and written_id in rows_by_number:
            return rows_by_number[written_id]
        if written_id in rows_by_name:
            return rows_by_name[written_id]
        components = split_path(written_id)
        rows = rows_by_name.get(components[-1], []) if components else []
        return [row for row in rows if split_path(paths[row])[-2:] == components[-2:]] or rows

    return {
        "ids": {written_id: rows_by_id.get(written_id, []) for written_id in is_number},
        "names": {written_id: match_name(written_id) for written_id in is_number},
    }


def _describe_mismatch(matches: ImageMatches) -> str:
    unknown_ids = sorted(written_id for written_id, row_indices in matches.items() if not row_indices)
    if unknown_ids:
        return (
            f"image_id {format_list(unknown_ids)} matches no image of this dataset. "
            "Use the annotation file's ids or the images' file stems, for this dataset's images only."
        )
    ambiguous_ids = sorted(written_id for written_id, row_indices in matches.items() if len(row_indices) > 1)
    return (
        f"image_id {format_list(ambiguous_ids)} matches several images of this dataset. "
        "Use file stems, or the image_id of the dataset's images.parquet."
    )
