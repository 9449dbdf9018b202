"""Runs MediaPipe's hand landmarker on images, in a subprocess."""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from synthtrial.core.boxes import Floats
from synthtrial.core.pixels import load_rgb
from synthtrial.core.progress import track_progress
from synthtrial.datasets.hands.environment import run_command

SCRIPT_PATH = Path(__file__).with_name("find_landmarks.py")
MAX_IMAGE_SIZE = 640  # pixels along the longer side


def find_hands(paths: list[str], python: Path, model: Path) -> list[list[Floats]]:
    """Returns the hands in each image, as normalized landmarks of shape (21, 2) in the EXIF-transposed image.

    Args:
        paths: The image files.
        python: An interpreter that has MediaPipe.
        model: The hand landmarker task file.
    """
    with tempfile.TemporaryDirectory() as directory:
        for index, path in enumerate(track_progress(paths, len(paths), "images to search for hands")):
            image = Image.fromarray(load_rgb(path, min_size=MAX_IMAGE_SIZE))
            image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
            image.save(Path(directory, f"{index}.jpg"), quality=95)
        run_command(
            [python, "-I", SCRIPT_PATH, model, directory],
            f"run MediaPipe with {python} and {model}",
            "`python` must have MediaPipe 0.10.32, and `model` must be a hand landmarker task file.",
        )
        hands_by_stem = json.loads(Path(directory, "landmarks.json").read_text(encoding="utf-8"))
    return [[np.array(hand) for hand in hands_by_stem[str(index)]] for index in range(len(paths))]
