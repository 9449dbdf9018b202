"""The choice of a train/test split, or of k-fold cross-validation, for the real dataset."""

from typing import Any, NamedTuple

from synthtrial.audit.leakage import find_leaks
from synthtrial.core.cache import Cache
from synthtrial.core.errors import UserError
from synthtrial.datasets.dataset import VALIDATION_SPELLINGS, Dataset
from synthtrial.datasets.units import describe_units
from synthtrial.study.leakage import Leakage

MIN_TEST_UNIT_COUNT = 30  # With fewer units in the dataset's own test split, cross-validation has much more power.
MAX_CROSS_VALIDATION_UNIT_COUNT = 150
TEST_FRACTION = 0.3
GPU_FOLD_COUNT = 5
CPU_FOLD_COUNT = 3


class SplitChoice(NamedTuple):
    """How a study divides the real dataset.

    Attributes:
        split: The settings of the operation `split`, or None if the dataset keeps its own split.
        train: The reference to the training images.
        test: The reference to the test images.
        test_unit_count: The number of independent groups that are tested on.
        message: A line that tells the user what was chosen.
    """

    split: dict[str, Any] | None
    train: str
    test: str
    test_unit_count: int
    message: str

    @property
    def fold_count(self) -> int:
        return (self.split or {}).get("folds", 1)


def choose_split(real: Dataset, on_gpu: bool, thread_count: int, cache: Cache) -> SplitChoice:
    """Returns the dataset's own split if it is usable, and else folds or a single split, depending on its size.

    Args:
        real: The real dataset, with its units assigned.
        on_gpu: Whether the study trains on a GPU, which allows more folds.
        thread_count: The number of threads for the search for data leakage.
        cache: The cache of that search.
    """
    sentences = []
    test_name = next((name for name in ("test", *VALIDATION_SPELLINGS) if name in real.splits), None)
    if test_name and "train" in real.splits:
        train = real.get_split("train")
        test = real.get_split(test_name)
        defect = _find_split_defect(train, test, thread_count, cache)
        if not defect:
            message = f"The real dataset keeps its own split: {len(train):,} training and {len(test):,} test images."
            return SplitChoice(None, "real.train", f"real.{test_name}", _count_units(test), message)
        sentences.append(f"The real dataset's own split is not used: {defect}.")

    unit_count = _count_units(real)
    if unit_count < 2:
        raise UserError(
            f"The real dataset {describe_units(real.images)} Nothing is left to test on. Add images of other scenes "
            "or, if these are independent, add --set real.accept=lookalikes"
        )
    sentences.append(f"The real images form {unit_count:,} independent groups.")
    split: dict[str, Any]
    if unit_count > MAX_CROSS_VALIDATION_UNIT_COUNT:
        split = {"fractions": {"train": 1 - TEST_FRACTION, "test": TEST_FRACTION}}
        test_unit_count = round(unit_count * TEST_FRACTION)
        sentences.append(f"{TEST_FRACTION:.0%} of them are held out for testing.")
    else:
        fold_count = min(GPU_FOLD_COUNT if on_gpu else CPU_FOLD_COUNT, unit_count)
        split = {"folds": fold_count}
        test_unit_count = unit_count
        sentences.append(f"{fold_count}-fold cross-validation tests each image once.")
    return SplitChoice(split, "photos.train", "photos.test", test_unit_count, " ".join(sentences))


def _count_units(dataset: Dataset) -> int:
    return dataset.images["unit"].n_unique()


def _find_split_defect(train: Dataset, test: Dataset, thread_count: int, cache: Cache) -> str | None:
    if _count_units(test) < MIN_TEST_UNIT_COUNT:
        return f"its test split has only {_count_units(test)} independent groups"
    if set(train.objects["class"]) != set(test.objects["class"]):
        return "its splits do not have the same classes"
    if find_leaks({"train": train}, {}, {"test": test}, [], Leakage(), thread_count, cache).leaks.height:
        return "images of its test split leak into its training split"
    return None
