"""The `audit` command, which checks a dataset outside a study."""

import argparse

from synthtrial.audit.standalone import audit_paths, parse_read_spec
from synthtrial.core.errors import UserError, suggest_choice
from synthtrial.core.results import Results
from synthtrial.core.tables import Tables
from synthtrial.report import ReportData, regenerate_report
from synthtrial.report.console import format_findings
from synthtrial.study.leakage import LEAK_KINDS, Leakage
from synthtrial.study.reading import Read
from synthtrial.workflow import count_usable_cores

MIN_IMAGE_SIZE = 64
MAX_IMAGE_SIZE = 4096
MAX_REPORT_THREADS = 4
AGAINST_PREFIX = "against."


def run_command(options: argparse.Namespace) -> int:
    """Audits the dataset `options.path`. Returns the exit status 1 if it has errors, and else 0."""
    _validate_options(options)
    spec, against_spec = _build_read_specs(options)
    results = Results(options.out)
    thread_count = count_usable_cores()
    error_count = audit_paths(spec, against_spec, results, thread_count, options.imgsz, Leakage(allow=options.allow))
    regenerate_report(results, min(thread_count, MAX_REPORT_THREADS))
    results.files.compact_journals()
    print(format_findings(ReportData(results, Tables.from_results(results))))
    print(f"Report: {results.report.absolute()}")
    return 1 if error_count else 0


def _validate_options(options: argparse.Namespace) -> None:
    if not MIN_IMAGE_SIZE <= options.imgsz <= MAX_IMAGE_SIZE:
        raise UserError(
            f"--imgsz {options.imgsz}: it is the longer side in pixels, from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}."
        )
    for kind in options.allow:
        if kind not in LEAK_KINDS:
            raise UserError(
                f"--allow {kind}: there is no such kind of data leakage. {suggest_choice(kind, LEAK_KINDS)}"
            )
    for setting in options.set:
        if setting.startswith(AGAINST_PREFIX) and not options.against:
            raise UserError(f"--set {setting} is for the dataset of --against, which is not given.")


def _build_read_specs(options: argparse.Namespace) -> tuple[Read, Read | None]:
    """Returns the settings for reading the audited dataset, and the dataset of `--against`."""
    keys = {"read": options.path, "group": options.group, "manifest": options.manifest, "accept": options.accept}
    if options.names:
        keys["names"] = [name.strip() for name in options.names.split(",")]
    provided_keys = {key: value for key, value in keys.items() if value}
    own_settings = [setting for setting in options.set if not setting.startswith(AGAINST_PREFIX)]
    spec = parse_read_spec(provided_keys, own_settings)
    if not options.against:
        return spec, None
    shared_keys = spec.model_dump(include={"group", "accept"}, exclude_defaults=True)
    against_settings = [setting for setting in options.set if setting.startswith(AGAINST_PREFIX)]
    return spec, parse_read_spec({"read": options.against} | shared_keys, against_settings, AGAINST_PREFIX)
