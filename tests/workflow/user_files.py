"""A study whose runs are stored and finish instantly, and helpers that track the user's files beside its results."""

import os
import sys

from builders import write_tiny_study

# It predicts seeded random boxes, so that every stored byte matters to some metric.
PROGRAM = """
import json, random, sys

generator = random.Random(sys.argv[4])
dataset = json.load(open(sys.argv[2] + "/annotations.json"))
detections = [
    {
        "image_id": image["id"],
        "category_id": generator.choice(dataset["categories"])["id"],
        "bbox": [generator.uniform(0, 50), generator.uniform(0, 35), 22, 22],
        "score": generator.random(),
    }
    for image in dataset["images"]
    for _ in range(60)
]
json.dump(detections, open(sys.argv[3], "w"))
"""


def write_quick_study(directory, **keys):
    """Writes a study with one regime and a `command` detector, and returns its path."""
    program_path = directory / "program" / "predict.py"
    if not program_path.exists():
        program_path.parent.mkdir(parents=True)
        program_path.write_text(PROGRAM)
    detector = {"type": "command", "run": [sys.executable, program_path, "{train}", "{images}", "{out}", "{seed}"]}
    study = {"detectors": {"net": detector}, "regimes": {"one": {"train": "first"}}, "baseline": None}
    return write_tiny_study(directory, **(study | keys))


def corrupt_file(path, generator):
    """Changes up to 512 random bytes, and keeps the size and the modification time."""
    status = path.stat()
    content = bytearray(path.read_bytes())
    start = generator.randrange(len(content))
    for index in range(start, min(start + generator.choice([1, 8, 512]), len(content))):
        content[index] ^= generator.randrange(1, 256)
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


class UserFiles:
    """Files that the user has added, which no command may change."""

    def __init__(self):
        self.contents = {}

    def add_file(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"the user's file {len(self.contents)}")
        self.track_files([path])

    def track_files(self, paths):
        self.contents |= {path: path.read_bytes() for path in paths if path.is_file()}

    def list_changed_files(self):
        return [path for path, content in self.contents.items() if not path.is_file() or path.read_bytes() != content]
