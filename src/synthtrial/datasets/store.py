"""The built datasets of one study, looked up by dataset reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.cache import NO_CACHE, Cache
from synthtrial.core.errors import UserError, format_list
from synthtrial.core.tables import read_table, write_table
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.selections import SELECTIONS
from synthtrial.study.references import DatasetReference


@dataclass
class DatasetStore:
    """Loads the datasets below `directory` on demand: `store["real.train"]` is the split `train` of `real`.

    A reference is a `DatasetReference` or its text.
    """

    directory: Path
    loaded: dict[str, Dataset] = field(default_factory=dict)  # by dataset name
    cache: Cache = NO_CACHE  # for values that are computed from images and labels

    def __getitem__(self, reference: DatasetReference | str) -> Dataset:
        reference = DatasetReference(reference)
        dataset = self._load_split(reference.without_selection)
        if reference.selection is None:
            return dataset
        selection_name, arguments = reference.selection
        return dataset.with_images(SELECTIONS[selection_name](dataset, *arguments))

    def _load_split(self, reference: DatasetReference) -> Dataset:
        name = str(reference.dataset)
        if name not in self.loaded:
            self.loaded[name] = Dataset.load(self.directory / name)
        if reference.split_name is None:
            return self.loaded[name]
        try:
            return self.loaded[name].get_split(reference.split_name)
        except UserError as error:
            raise UserError(f"'{reference}': in dataset '{name}' {error}") from None

    def list_names(self) -> list[str]:
        """Returns the sorted names of the datasets that are saved in the store."""
        return sorted(file.parent.name for file in self.directory.glob("*/images.parquet"))

    def read_table(self, name: str, table: str) -> pl.DataFrame:
        """Returns the additional table `table` that the operation of the dataset `name` has saved."""
        return read_table(self.directory / name / f"{table}.parquet")

    def save_classes(self, name: str, classes: Sequence[str]) -> None:
        """Saves the study's `classes` with the dataset `name`."""
        write_table(pl.DataFrame({"class": classes}, {"class": pl.String}), self.directory / name / "classes.parquet")

    def get_classes(self, reference: DatasetReference | str) -> list[str]:
        """Returns the classes that were saved with the dataset of `reference`, in the study's order.

        None are saved outside a study or in results of format 1. The result is then the sorted classes of all datasets.
        """
        file = self.directory / str(DatasetReference(reference).dataset) / "classes.parquet"
        saved_classes = read_table(file)["class"].to_list() if file.exists() else []
        if saved_classes:
            return saved_classes
        classes: set[str] = set()
        for name in self.list_names():
            classes.update(self[name].boxes["class"].drop_nulls())
        return sorted(classes)

    def merge_folds(self, references: Sequence[DatasetReference | str]) -> Dataset:
        """Returns the union of one image set over its folds, given one of `references` for each fold.

        Images are compared by content, so an image that was derived in several folds counts once.
        """
        folds = [self[reference] for reference in references]
        if len(folds) == 1:
            return folds[0]
        images = pl.concat(
            [fold.images.with_columns(_fold_index=index) for index, fold in enumerate(folds)], how="diagonal_relaxed"
        )
        images = images.filter(pl.col("_fold_index") == pl.col("_fold_index").min().over("sha256"))
        boxes = [fold.with_images(images.filter(_fold_index=index)).boxes for index, fold in enumerate(folds)]
        return Dataset(images.drop("_fold_index"), pl.concat(boxes, how="diagonal_relaxed"))

    def merge_datasets(self, references: Sequence[DatasetReference | str]) -> Dataset:
        """Returns all images of `references`. An image that is in several counts once, and its labels must agree."""
        merged = self[references[0]]
        for reference in references[1:]:
            added = self[reference]
            shared = added.images.join(merged.images, on="image_id", how="semi")
            conflicts = _collect_labels(merged.with_images(shared)) ^ _collect_labels(added.with_images(shared))
            if conflicts:
                image_ids = sorted({row[0] for row in conflicts})
                raise UserError(
                    f"{format_list(references, 20)} cannot be merged: they have different labels for the same images "
                    f"({format_list(image_ids, 3)}). Keep one set of labels for each image."
                )
            added = added.with_images(added.images.join(shared, on="image_id", how="anti", maintain_order="left"))
            merged = Dataset(
                pl.concat([merged.images, added.images], how="diagonal_relaxed"),
                pl.concat([merged.boxes, added.boxes], how="diagonal_relaxed"),
            )
        return Dataset(merged.images, merged.boxes)


def _collect_labels(dataset: Dataset) -> set[tuple[str, ...]]:
    return set(dataset.boxes.select("image_id", "class", *CXCYWH, "crowd").iter_rows())
