"""The `doctor` command, which checks this machine or a cluster before a study."""

import argparse
from functools import partial
from itertools import chain
from pathlib import Path

from synthtrial.cli.doctor import cluster, machine, run_checks

DEFAULT_STUDY_PATH = Path("study.yaml")


def run_command(options: argparse.Namespace) -> int:
    """Runs the checks that `options` select. Returns the exit status 1 if one fails, and else 0."""
    if options.as_job:
        shared_directory_check = ("shared directory", partial(cluster.check_lease_visible, options.as_job))
        return 0 if run_checks([*machine.iter_checks(None, True, options.gpu), shared_directory_check]) else 1
    study_path = options.study
    if study_path is None and DEFAULT_STUDY_PATH.exists():
        study_path = DEFAULT_STUDY_PATH
    is_local = options.profile in (None, "local")
    checks = machine.iter_checks(study_path, is_local)
    if not is_local:
        from synthtrial.cli.run import resolve_profile  # Imported late, so that a broken library fails only its check.

        profile_path = Path(resolve_profile(options.profile), "config.yaml")
        checks = chain(checks, cluster.ClusterChecks(profile_path, not options.cpu, options.wait).iter_checks())
    return 0 if run_checks(checks) else 1
