"""Usage: python find_landmarks.py MODEL DIRECTORY

Writes DIRECTORY/landmarks.json, which maps the stem of each JPEG in DIRECTORY to its hands, each as 21 normalized
(x, y) landmarks. This script runs in MediaPipe's environment, where synthtrial is not installed.
"""

import json
import re
import sys
from importlib.metadata import version
from pathlib import Path

FIRST_VERSION_WITH_TELEMETRY = [0, 10, 35]


def main(model_path: str, directory: Path) -> None:
    """Detects the hands in the images in `directory` with the task file at `model_path`."""
    installed_version = version("mediapipe")
    if [int(number) for number in re.findall(r"\d+", installed_version)] >= FIRST_VERSION_WITH_TELEMETRY:
        raise RuntimeError(f"MediaPipe {installed_version} can send usage reports. Install mediapipe==0.10.32")

    import mediapipe

    tasks = mediapipe.tasks
    options = tasks.vision.HandLandmarkerOptions(tasks.BaseOptions(model_asset_path=model_path), num_hands=2)
    hands_by_stem = {}
    with tasks.vision.HandLandmarker.create_from_options(options) as landmarker:
        for path in directory.glob("*.jpg"):
            hands = landmarker.detect(mediapipe.Image.create_from_file(str(path))).hand_landmarks
            hands_by_stem[path.stem] = [[(point.x, point.y) for point in hand] for hand in hands]
    (directory / "landmarks.json").write_text(json.dumps(hands_by_stem), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
