"""The Snakemake logger plug-in `synthtrial`, which `synthtrial run` selects with `--logger synthtrial`.

Snakemake imports every installed plug-in in every invocation, so the console is imported only when this one is used.
"""

import logging

from snakemake_interface_logger_plugins.base import LogHandlerBase


class LogHandler(LogHandlerBase):
    """Passes Snakemake's log records, in Snakemake's own format, to a `RunConsole`."""

    writes_to_file = False  # The log's path is known only once the Snakefile is parsed.
    has_filter = False
    has_formatter = False
    needs_rulegraph = False

    def __post_init__(self) -> None:
        from synthtrial.workflow.console import RunConsole, release_startup_output

        startup_output = release_startup_output()
        self._console: RunConsole | None = None
        if self.writes_to_stream:
            self._console = RunConsole(startup_output)
            self._console.enable()

    @property
    def writes_to_stream(self) -> bool:
        """False in a dry run, so that Snakemake's default handler prints the jobs."""
        return not self.common_settings.dryrun

    def emit(self, record: logging.LogRecord) -> None:
        from synthtrial.workflow.console import SnakemakeMessage

        if self._console is None:
            return
        try:
            text = self.format(record)
        except Exception:  # It would end the thread that delivers all later records.
            self.handleError(record)
            return
        # Snakemake's queue turns an event without a message into the text "None".
        if text and text != "None":
            self._console.add_message(SnakemakeMessage(record.levelno, getattr(record, "event", None), text))

    def close(self) -> None:
        if self._console is not None:
            self._console.close()
            self._console = None  # The `logging` module closes every handler again at exit.
        super().close()
