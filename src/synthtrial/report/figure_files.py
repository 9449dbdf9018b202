"""Rendering of figures, which takes most of a report's time, on several cores."""

import base64
import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from PIL import Image

from synthtrial.core.drawing import encode_jpeg
from synthtrial.core.files import atomic_write
from synthtrial.core.processes import fork_workers
from synthtrial.report.blocks import Plot

_plots: list[Plot] = []  # Forked workers inherit these, which is cheaper than pickling them.


def render_figures(plots: Sequence[Plot], output_directory: Path | None, threads: int) -> dict[Plot, str]:
    """Renders `plots`, and returns the data URL of each.

    Args:
        plots: The figures, which are cleared afterwards.
        output_directory: Where each is also written as PNG and PDF, or None to write no files.
        threads: The number of processes.
    """
    _plots[:] = plots
    with fork_workers(threads) as workers:
        urls = list(workers.map(partial(_render_figure, output_directory), range(len(plots)), "drawing figure"))
    _plots.clear()
    return dict(zip(plots, urls, strict=True))


def get_figure_paths(plot: Plot, directory: Path) -> tuple[Path, Path]:
    """Returns the paths of the PNG and the PDF of `plot` in `directory`."""
    return directory / f"{plot.name}.png", directory / f"{plot.name}.pdf"


def _render_figure(output_directory: Path | None, index: int) -> str:
    plot = _plots[index]
    stream = io.BytesIO()
    # Strong compression of photographic content is slow, and saves little.
    options = {"compress_level": 1 if plot.is_photographic else 6}
    plot.figure.savefig(stream, format="png", metadata={"Description": plot.caption}, pil_kwargs=options)
    if output_directory:
        plot.figure.set_layout_engine(None)  # The layout is done, and repeating it costs as much as drawing.
        png_path, pdf_path = get_figure_paths(plot, output_directory)
        with atomic_write(png_path) as temporary_png_path, atomic_write(pdf_path) as temporary_pdf_path:
            temporary_png_path.write_bytes(stream.getvalue())
            plot.figure.savefig(temporary_pdf_path, metadata={"CreationDate": None})
    plot.figure.clear()
    if plot.is_photographic:
        return _encode_data_url("image/jpeg", encode_jpeg(Image.open(stream).convert("RGB")))
    return _encode_data_url("image/png", stream.getvalue())


def _encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
