"""What the name and location of a file say about its role."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from synthtrial.core.results import MARKER_NAME, RESERVED_NAMES
from synthtrial.datasets.io.naming import IMAGE_SUFFIXES

SHELL_SUFFIXES = frozenset({".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".mk", ".env"})
INCLUDING_SUFFIXES = frozenset({".r", ".jl"})  # languages that name the files that they include
OPAQUE_SUFFIXES = frozenset({".js", ".mjs", ".ts", ".lua", ".m", ".pl", ".rb"})  # whose imports are not analyzed
NATIVE_SUFFIXES = frozenset({".so", ".pyx", ".c", ".cc", ".cpp", ".cu", ".h"})
CODE_SUFFIXES = SHELL_SUFFIXES | INCLUDING_SUFFIXES | OPAQUE_SUFFIXES | NATIVE_SUFFIXES | {".py", ".ipynb"}
CONFIG_SUFFIXES = frozenset({".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".prototxt"})
SOURCE_SUFFIXES = CODE_SUFFIXES | CONFIG_SUFFIXES
WEIGHTS_SUFFIXES = frozenset({".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".weights"})
DOCUMENT_SUFFIXES = IMAGE_SUFFIXES | {".md", ".rst", ".html", ".pdf", ".svg", ".log"}

OUTPUT_DIRECTORIES = frozenset(
    {"runs", "out", "output", "outputs", "logs", "wandb", "mlruns", "lightning_logs", "work_dirs", "multirun"}
)
LIBRARY_DIRECTORIES = frozenset({"site-packages", "dist-packages", "node_modules", "__pycache__"})
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
SYSTEM_DIRECTORIES = ("/bin/", "/dev/", "/etc/", "/lib/", "/proc/", "/run/", "/sbin/", "/sys/", "/usr/")
OUTPUT_WORD = re.compile(
    r"(out(put)?|log|save|result|metric|stat|report|prediction|cache|dest|counter|history)(s|file|dir|path)?"
)
CONFIG_WORD = re.compile(r"(conf(ig)?|cfg|(hyper|h)?param(eter)?|hyp|setting)(s|file|dir|path)?")
DOWNLOADED_WEIGHTS = re.compile(r"(yolo(v?\d+|_nas)[nsmlxtcbe]?6?u?|rtdetr-[lx])(-[a-z0-9]+)?\.pt")
STUDY_KEYS = (re.compile(r'^(\s*"datasets"|datasets)\s*:', re.MULTILINE), re.compile(r'\b(regimes|detectors)"?\s*:'))
MAX_SOURCE_BYTES = 2_000_000


def has_word(pattern: re.Pattern[str], names: Iterable[str]) -> bool:
    """Returns whether `pattern` matches a whole word of one of the identifiers `names`."""
    return any(pattern.fullmatch(word) for name in names for word in re.findall(r"[a-z]+", name.lower()))


def read_source(path: Path) -> str:
    """Returns the text of `path`, or an empty string for a file that is binary, unreadable or too large."""
    try:
        content = path.read_bytes() if path.stat().st_size <= MAX_SOURCE_BYTES else b""
    except OSError:
        return ""
    return "" if b"\0" in content else content.decode("utf-8-sig", errors="replace")


def is_study_file(path: Path) -> bool:
    """Returns whether `path` has the top-level keys of a study file."""
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        return False
    text = read_source(path)
    return all(key.search(text) for key in STUDY_KEYS)


def is_installed(path: Path) -> bool:
    """Returns whether `path` is a library or an executable of a Python environment."""
    if LIBRARY_DIRECTORIES.intersection(path.parts):
        return True
    is_executable = path.parent.name == "bin"
    has_marker = is_executable and any(os.path.lexists(path.parent.parent / name) for name in ENVIRONMENT_MARKERS)
    return has_marker or bool(re.fullmatch(r"python[\d.]*", path.name))


def is_in_results(path: Path) -> bool:
    """Returns whether `path` is one of the files that a study generates from its datasets and runs."""
    # A project's own directory may be a results directory, as after `--results .`.
    return any(parent.name in RESERVED_NAMES and (parent.parent / MARKER_NAME).exists() for parent in path.parents)


def walk_files(directory: Path) -> Iterator[Path]:
    """Yields the files below `directory` in name order, without images, environments, outputs and results."""
    for parent, directory_names, file_names in os.walk(directory):
        is_foreign = any(name in directory_names or name in file_names for name in (MARKER_NAME, *ENVIRONMENT_MARKERS))
        if is_foreign and parent != str(directory):
            directory_names.clear()
            continue
        skipped = OUTPUT_DIRECTORIES | LIBRARY_DIRECTORIES
        directory_names[:] = sorted(name for name in directory_names if name not in skipped and name[0] != ".")
        for name in sorted(file_names):
            if name[name.rfind(".") :].lower() in SOURCE_SUFFIXES | {".json"} and name[0] != ".":
                yield Path(parent, name)
