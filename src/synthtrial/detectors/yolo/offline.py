"""Import this before Ultralytics. It disables network access, the user's settings and code execution from files."""

import os
import tempfile
from importlib import import_module

from PIL import Image

from synthtrial.core.errors import UserError

ULTRALYTICS_VERSION = "8.4.190"  # It is pinned, because the training loop calls its internals.

# Each process has its own directory, since parallel jobs would race on one settings.json.
_settings_directory = tempfile.TemporaryDirectory(prefix="synthtrial-")
os.environ.update(
    YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=_settings_directory.name
)
os.environ["ULTRALYTICS_SAFE_LOAD"] = "true"  # Otherwise a weights or architecture file can run any code.
os.environ.pop("ULTRALYTICS_API_KEY", None)

# Ultralytics replaces Pillow's `open` with a function that tries to install a plugin for any unreadable file.
_pillow_open = Image.open
import_module("ultralytics.utils.patches")
Image.open = _pillow_open

# `ultralytics` and `ultralytics-opencv-headless` install the same files, and the later one wins.
_installed_version = import_module("ultralytics").__version__
if _installed_version != ULTRALYTICS_VERSION:
    raise UserError(
        f"Ultralytics {_installed_version} is in use, and synthtrial needs {ULTRALYTICS_VERSION}. Install synthtrial "
        "in its own environment, or run: pip uninstall -y ultralytics && pip install --force-reinstall --no-deps "
        f"ultralytics-opencv-headless=={ULTRALYTICS_VERSION}"
    )
