"""What the sections of a report read: the tables, their summary, and each regime's color."""

from dataclasses import dataclass
from functools import cached_property

import polars as pl

from synthtrial.report.plots import get_palette_color
from synthtrial.summary import StudyTables, Summary, build_summary
from synthtrial.summary.tables import SeedValues

OLD_FORMAT_NOTICES = {
    1: "Release 0.1 made these results. It treated near-duplicates and video frames as independent, and could misread "
    "labels and predictions. Run the study again, which reuses its training runs.",
    2: "Release 0.2 made these results. It could misread high-bit-depth images, rotated boxes and incomplete "
    "predictions, and scored at most 300 detections in an image. Run the study again, which reuses its training runs.",
}


@dataclass
class ReportData(StudyTables):
    """The tables of a results directory. `notice` says why they are out of date, if they are."""

    notice: str | None = None

    @cached_property
    def summary(self) -> Summary:
        """The study's conclusions. A standalone audit has none."""
        return build_summary(self)

    @property
    def is_from_first_release(self) -> bool:
        """Whether release 0.1 wrote the tables. Its rules could give a wrong verdict."""
        return self.format_version < 2

    @property
    def notices(self) -> list[str]:
        """Every reason why the tables are out of date."""
        return [notice for notice in (self.notice, OLD_FORMAT_NOTICES.get(self.format_version)) if notice]

    def get_color(self, regime: str) -> str:
        """Returns the color that the declared `regime` has in all figures."""
        return get_palette_color(list(self.study["regimes"]).index(regime))


def compute_seed_means(table: pl.DataFrame, column: str) -> SeedValues:
    """Returns the mean of `column` over the folds in `table`, for each seed."""
    return dict(table.group_by("seed", maintain_order=True).agg(pl.mean(column)).iter_rows())


def label_seeds_with_folds(table: pl.DataFrame) -> pl.DataFrame:
    """Returns `table` with `seed` as text that also names the fold, if it has folds."""
    if not table["fold"].count():
        return table
    return table.with_columns(seed=pl.format("{}, fold {}", "seed", "fold"))
