"""One self-contained HTML page, and the files of its tables and figures."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from synthtrial import __version__
from synthtrial.core.files import write_text
from synthtrial.report.blocks import Block, Overview, Plot, Table
from synthtrial.report.data import ReportData
from synthtrial.report.figure_files import get_figure_paths, render_figures
from synthtrial.report.plots import STYLE
from synthtrial.report.privacy import build_path_redactor
from synthtrial.report.table_files import write_table_files

BlockBuilder = Callable[[ReportData], Iterable[Block]]
Sections = Mapping[str, Sequence[BlockBuilder]]
MAX_TABLE_ROWS = 200
INLINE_CODE_PATTERN = re.compile("`([^`]+)`")


def write_page(title: str, sections: Sections, data: ReportData, output_directory: Path, threads: int) -> list[Path]:
    """Writes report.html. The main page of a results directory also gets a file for each figure and table.

    Args:
        title: The page's title.
        sections: The functions that build each section's blocks, by heading. A section without blocks is omitted.
        data: The tables to render.
        output_directory: The directory of the page.
        threads: The number of processes that render figures.

    Returns:
        The paths of the figure and table files.
    """
    is_main_page = output_directory == data.results.directory
    figure_directory = output_directory / "figures"
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        blocks_by_heading = _build_sections(sections, data)
        blocks = [block for section_blocks in blocks_by_heading.values() for block in section_blocks]
        plots = _collect_plots(blocks)
        image_urls = render_figures(plots, figure_directory if is_main_page else None, threads)
    paths: list[Path] = []
    if is_main_page:
        for plot in plots:
            paths += get_figure_paths(plot, figure_directory)
        for block in blocks:
            if isinstance(block, Table):
                paths += write_table_files(block, output_directory / "tables")
    template = _create_environment(data).get_template("page.html")
    html = template.render(
        title=title,
        notices=data.notices,
        sections=blocks_by_heading,
        has_overview=any(isinstance(block, Overview) for block in blocks),
        image_urls=image_urls,
        max_rows=MAX_TABLE_ROWS,
        version=__version__,
    )
    write_text(output_directory / "report.html", html)
    return paths


def drop_constant_columns(constants: Mapping[str, str], table: Table) -> Table:
    """Returns `table` without the columns that only repeat their value in `constants`, a mapping by column title.

    On a phone, such columns would push the results off the screen.
    """
    indices = []
    for index, title in enumerate(table.header):
        if title not in constants or any(row[index] != constants[title] for row in table.rows):
            indices.append(index)
    header = [table.header[index] for index in indices]
    rows = [[row[index] for index in indices] for row in table.rows]
    return replace(table, header=header, rows=rows)


def _get_constant_columns(data: ReportData) -> dict[str, str]:
    if not data.has_rows("study"):
        return {}
    values_by_title = {"Detector": list(data.study["detectors"]), "Test set": data.test_sets}
    return {title: values[0] for title, values in values_by_title.items() if len(values) == 1}


def _build_sections(sections: Sections, data: ReportData) -> dict[str, list[Block]]:
    blocks_by_heading = {}
    for heading, builders in sections.items():
        blocks = [block for build_blocks in builders for block in build_blocks(data)]
        if blocks:
            blocks_by_heading[heading] = blocks
    return blocks_by_heading


def _collect_plots(blocks: Iterable[Block]) -> list[Plot]:
    candidates = (block.plot if isinstance(block, Overview) else block for block in blocks)
    return [candidate for candidate in candidates if isinstance(candidate, Plot)]


def _create_environment(data: ReportData) -> Environment:
    redact_paths = build_path_redactor(data)

    def format_prose(text: str) -> Markup:
        return Markup(INLINE_CODE_PATTERN.sub(r"<code>\1</code>", str(escape(redact_paths(text)))))

    environment = Environment(
        loader=PackageLoader("synthtrial.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["format_prose"] = format_prose
    environment.filters["redact_paths"] = redact_paths
    environment.filters["drop_constant_columns"] = partial(drop_constant_columns, _get_constant_columns(data))
    return environment
