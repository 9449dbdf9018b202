"""The terminal output of `synthtrial run`: the progress, then the summary or the causes of failures.

The logger plug-in `snakemake_logger_plugin_synthtrial` creates the console, and gives it Snakemake's log records. The
controller tells it when the jobs start and end.
"""

import io
import logging
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, NamedTuple, TextIO

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text
from snakemake_interface_logger_plugins.common import LogEvent

from synthtrial.core.durations import format_duration
from synthtrial.core.errors import describe_error
from synthtrial.core.progress import log
from synthtrial.core.results import Results
from synthtrial.workflow.job_stderr import set_job_stderr
from synthtrial.workflow.progress_monitor import StudyProgress

# Without a terminal, a line is printed at this many points of the training, and after a pause of this length.
TRAINING_LINE_COUNT = 20
MAX_SECONDS_BETWEEN_LINES = 600.0
LOG_TAIL_LINE_COUNT = 25
DISK_PROBE_BYTES = 2**16


class SnakemakeMessage(NamedTuple):
    """One formatted log record of Snakemake."""

    level: int
    event: LogEvent | None
    text: str


class FailureReport(NamedTuple):
    """The error messages of the failed jobs, and a hint on how to continue."""

    job_errors: Sequence[str]
    hint: str | None


class RunConsole:
    """Shows the progress of a study, and writes Snakemake's output to a log file instead of the terminal.

    Args:
        startup_output: What Snakemake printed before its loggers existed, which is only for the log.
    """

    active: ClassVar["RunConsole | None"] = None  # It is None without the plug-in, and in a dry run.

    def __init__(self, startup_output: str = "") -> None:
        self.log_path: Path | None = None  # It is set when the jobs start.
        self._terminal = Console(file=sys.stderr, soft_wrap=True)
        self._startup_output = startup_output
        self._early_messages: list[SnakemakeMessage] = []
        self._last_message: SnakemakeMessage | None = None
        self._failure: FailureReport | None = None
        self._log_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._progress_thread: threading.Thread | None = None

    def enable(self) -> None:
        """Makes this the console of the controller, and the destination of the package's own log."""
        RunConsole.active = self
        log.handlers = [_ConsoleLogHandler(self)]

    def print_text(self, text: str) -> None:
        """Prints `text` above the live progress line."""
        self._terminal.print(Text(text))

    def add_message(self, message: SnakemakeMessage) -> None:
        """Appends `message` to the log, or retains it if no job has started yet. Any thread may call this."""
        with self._log_lock:
            self._last_message = message
            if self.log_path is None:
                self._early_messages.append(message)
            else:
                _append_to_log(self.log_path, f"{message.text}\n")

    def start_progress(self, log_path: Path, read_progress: Callable[[], StudyProgress]) -> None:
        """Starts the log at `log_path`, and a thread that shows what `read_progress` returns."""
        log_path.parent.mkdir(exist_ok=True)
        with self._log_lock:
            early_output = "".join(f"{message.text}\n" for message in self._early_messages)
            _append_to_log(log_path, self._startup_output + early_output)
            self.log_path = log_path
        set_job_stderr(log_path)
        show_progress = self._show_live_line if self._terminal.is_interactive else self._show_plain_lines
        updates = self._poll_progress(read_progress)
        self._progress_thread = threading.Thread(target=show_progress, args=[updates], daemon=True)
        self._progress_thread.start()

    def stop_progress(self) -> None:
        """Stops the progress thread, and erases the live line."""
        self._stop_event.set()
        if self._progress_thread:
            self._progress_thread.join()

    def report_failure(self, failure: FailureReport) -> None:
        """Makes `close` print `failure`. By then the log has all of Snakemake's records, which arrive by a queue."""
        self._failure = failure

    def close(self) -> None:
        """Prints why the run failed, or what Snakemake reported if it started no job."""
        self.stop_progress()
        if self.log_path is None:
            for text in _select_early_output(self._early_messages):
                self.print_text(text)
        elif self._failure:
            explanations = [f"\n{error}" for error in self._failure.job_errors]
            self._print_failure(explanations or [_explain_silent_failure(self.log_path)], self._failure.hint)
        elif self._last_message and self._last_message.event == LogEvent.ERROR:
            # An exception has ended the workflow without `onerror`, as one in an input function does.
            self._print_failure([self._last_message.text])

    def _print_failure(self, explanations: Sequence[str], hint: str | None = None) -> None:
        for explanation in explanations:
            self.print_text(explanation)
        self.print_text(f"Complete log: {self.log_path}")
        if hint:
            self.print_text(hint)

    def _poll_progress(self, read_progress: Callable[[], StudyProgress]) -> Iterator[StudyProgress]:
        interval_seconds = 0.5
        while not self._stop_event.wait(interval_seconds):
            start_cpu_time = time.thread_time()
            start_time = time.monotonic()
            with suppress(OSError):  # A job may delete a file while it is being read.
                yield read_progress()
            # A large study is polled less often, so that polling takes at most 1% of a core.
            cpu_seconds = time.thread_time() - start_cpu_time
            wall_seconds = time.monotonic() - start_time
            interval_seconds = max(1, 100 * cpu_seconds, 5 * wall_seconds)

    def _show_live_line(self, updates: Iterator[StudyProgress]) -> None:
        spinner = Spinner("dots", "Starting")
        with Live(
            spinner,
            console=self._terminal,
            transient=True,
            refresh_per_second=4,
            redirect_stderr=False,
            redirect_stdout=False,
        ):
            self._terminal.show_cursor()  # A controller that is killed could not restore it.
            for progress in updates:
                spinner.update(text=Text(format_progress(progress)))

    def _show_plain_lines(self, updates: Iterator[StudyProgress]) -> None:
        printed_milestones = set()
        printed_lines = set()
        print_time = time.monotonic()
        for progress in updates:
            line = format_progress(progress)
            training_interval = int((progress.training_fraction or 0) * TRAINING_LINE_COUNT)
            milestone = (progress.activity, training_interval, progress.remaining_seconds is None)
            is_new = milestone not in printed_milestones and line not in printed_lines
            if is_new or time.monotonic() - print_time > MAX_SECONDS_BETWEEN_LINES:
                self.print_text(line)
                printed_milestones.add(milestone)
                printed_lines.add(line)
                print_time = time.monotonic()


class _ConsoleLogHandler(logging.Handler):
    def __init__(self, console: RunConsole) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print_text(record.getMessage())


class _StartupBuffer(io.StringIO):
    def __init__(self, stderr: TextIO) -> None:
        super().__init__()
        self.stderr = stderr


@contextmanager
def buffer_startup_output() -> Iterator[None]:
    """Buffers `sys.stderr` until `release_startup_output` is called, or else prints it when the block ends.

    Snakemake prints its choice of profiles, and errors in its arguments, before it creates any logger.
    """
    sys.stderr = _StartupBuffer(sys.stderr)
    try:
        yield
    finally:
        startup_output = release_startup_output()
        sys.stderr.write(startup_output)


def release_startup_output() -> str:
    """Restores `sys.stderr`, and returns what `buffer_startup_output` has buffered."""
    buffer = sys.stderr
    if not isinstance(buffer, _StartupBuffer):
        return ""
    sys.stderr = buffer.stderr
    return buffer.getvalue()


def format_progress(progress: StudyProgress) -> str:
    """Returns `progress` as one line, such as `Training: 3 done, 2 running, 7 waiting. About 5 minutes left`."""
    total_text = "" if progress.total_count is None else f" of {progress.total_count}"
    details = []
    if progress.counts:
        details.append(", ".join(f"{count}{total_text} {state}" for state, count in progress.counts.items()))
    details += [f"{loop.label.lower()}: {loop.completed_count} of {loop.total}" for loop in progress.loops]
    line = progress.activity
    if details:
        line += f": {'; '.join(details)}"
    if progress.remaining_seconds:
        line += f". About {format_duration(progress.remaining_seconds)} left"
    return line


def print_audit_summary(results: Results, is_complete: bool) -> None:
    """Prints the audit's warnings in `results`, or unless `is_complete` only the counts of unannotated images."""
    # Imported late, since a run that ends with a report needs no Polars.
    from synthtrial.core.tables import Tables
    from synthtrial.report.console import describe_findings, describe_missing_labels
    from synthtrial.report.data import ReportData

    data = ReportData(results, Tables.from_results(results))
    if is_complete:
        lines = ["", *describe_findings(data), f"Audit: {results.audit.absolute()}/report.html"]
    else:
        lines = list(describe_missing_labels(data))
    for line in lines:
        print(line, flush=True)


def format_final_summary(results: Results) -> str:
    """Returns the text summary of the finished study in `results`, followed by the path of its report."""
    summary = (results.directory / "tables" / "summary.txt").read_text(encoding="utf-8")
    return f"\n{summary}\nReport: {results.report.absolute()}"


def _append_to_log(log_path: Path, text: str) -> None:
    # A full disk is reported by the write of a result.
    with suppress(OSError), log_path.open("a", encoding="utf-8", errors="replace") as stream:
        stream.write(text)


def _select_early_output(messages: Sequence[SnakemakeMessage]) -> list[str]:
    """Returns the text to show for an invocation in which the controller never started."""
    events = {message.event for message in messages}
    if LogEvent.WORKFLOW_STARTED not in events or LogEvent.RUN_INFO in events:
        # Snakemake has done something else, such as `--report`, or has run jobs with `--no-hooks`.
        return [message.text for message in messages if message.event != LogEvent.WORKFLOW_STARTED]
    # The last message is the outcome: an error, or that there is nothing to be done.
    *earlier_messages, last_message = messages
    return [*(message.text for message in earlier_messages if message.level != logging.INFO), last_message.text]


def _explain_silent_failure(log_path: Path) -> str:
    """Returns the text to show if no failed job could write its error: that of a full disk, or else the log's tail."""
    try:
        with tempfile.TemporaryFile(dir=log_path.parent) as probe:
            probe.write(bytes(DISK_PROBE_BYTES))
        lines = log_path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError as error:
        return describe_error(error)
    return "\n".join(lines[-LOG_TAIL_LINE_COUNT:])
