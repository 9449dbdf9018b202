"""Records the decision that a change to the training code needs: does it change the weights that training produces?

python tools/training_fingerprint.py --new-version "REASON"     it does; first raise TRAINING_VERSION
python tools/training_fingerprint.py --same-results "REASON"    it does not, on any device and in any precision
"""

import argparse
import ast
import json
from pathlib import Path

from synthtrial.core.files import compute_short_digest
from synthtrial.detectors.versions import TRAINING_VERSION

ROOT = Path(__file__).resolve().parents[1]
PACKAGE_DIRECTORY = ROOT / "src" / "synthtrial"
FINGERPRINT_FILE = ROOT / "tests" / "training" / "training_fingerprint.json"
# Whole directories where possible, so that a new module is covered.
INCLUDED_PATTERNS = (
    "training/**/*.py",
    "detectors/**/*.py",
    "core/boxes.py",
    "core/geometry.py",
    "core/pixels.py",
    "datasets/content.py",
    "evaluation/limits.py",
)
EXCLUDED_PATTERNS = (
    "methods.py",
    "predictions/*.py",
    "dependencies/*.py",
    "constant.py",
    "downloads.py",
    "patterns.py",
    "versions.py",
)


def hash_source(source: str) -> str:
    """Returns a hash of the Python code `source` that ignores docstrings, comment lines and blank lines."""
    lines = source.splitlines()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and node.end_lineno:
            lines[node.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - node.lineno + 1)
    return compute_short_digest([line for line in lines if line.strip() and not line.lstrip().startswith("#")])


def hash_training_code() -> dict[str, str]:
    """Returns the hash of each module that can change what training produces."""
    paths = sorted(path for pattern in INCLUDED_PATTERNS for path in PACKAGE_DIRECTORY.glob(pattern))
    return {
        path.relative_to(PACKAGE_DIRECTORY).as_posix(): hash_source(path.read_text(encoding="utf-8"))
        for path in paths
        if not any(map(path.match, EXCLUDED_PATTERNS))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    decision = parser.add_mutually_exclusive_group(required=True)
    decision.add_argument("--new-version", metavar="REASON")
    decision.add_argument("--same-results", metavar="REASON")
    arguments = parser.parse_args()
    recorded_version = json.loads(FINGERPRINT_FILE.read_bytes())["training_version"]
    if arguments.new_version and recorded_version >= TRAINING_VERSION:
        parser.error(f"raise TRAINING_VERSION in detectors/versions.py above {recorded_version} first")
    if arguments.same_results and recorded_version != TRAINING_VERSION:
        parser.error(f"TRAINING_VERSION has changed from {recorded_version}, so use --new-version")
    fingerprint = {
        "training_version": TRAINING_VERSION,
        "last_decision": arguments.new_version or f"Same results: {arguments.same_results}",
        "modules": hash_training_code(),
    }
    FINGERPRINT_FILE.write_text(json.dumps(fingerprint, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
