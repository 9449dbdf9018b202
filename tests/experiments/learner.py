"""A `command` detector for the colored blocks of `builders`. It logs its inputs to calls.jsonl, and learns from them.

It segments the blocks by color, and detects a block if it was trained on a correctly labeled one of about that size.
Each incorrect training label lowers its recall.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

CATEGORY_COLORS = {1: (255, 255, 0), 2: (255, 0, 0)}


def load_pixels(path):
    return np.asarray(Image.open(path).convert("RGB"))


def find_blocks(pixels):
    """Yields the category and the COCO box of each block in `pixels`."""
    for category_id, color in CATEGORY_COLORS.items():
        rows, columns = np.nonzero((pixels == color).all(axis=2))
        if len(rows):
            box = (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)
            yield category_id, [int(value) for value in box]


def read_coco(directory):
    """Returns the annotations in `directory`, and the path and the SHA-256 of each image by its id."""
    coco = json.loads(Path(directory, "annotations.json").read_text())
    paths = {image["id"]: Path(directory, image["file_name"]) for image in coco["images"]}
    hashes = {image_id: hashlib.sha256(path.read_bytes()).hexdigest() for image_id, path in paths.items()}
    return coco["annotations"], paths, hashes


train_directory, image_directory, output_path, seed = sys.argv[1:]
annotations, training_paths, training_hashes = read_coco(train_directory)
_, prediction_paths, prediction_hashes = read_coco(image_directory)
call = {"trained": list(training_hashes.values()), "predicted": list(prediction_hashes.values()), "seed": int(seed)}
with Path("calls.jsonl").open("a") as stream:
    print(json.dumps(call), file=stream)

learned_sizes = set()
incorrect_count = 0
for annotation in annotations:
    x, y, width, height = map(round, annotation["bbox"])
    crop = load_pixels(training_paths[annotation["image_id"]])[y : y + height, x : x + width]
    if (crop == CATEGORY_COLORS[annotation["category_id"]]).all(axis=2).mean() > 0.6:
        learned_sizes.add((width // 3, height // 3))
    else:
        incorrect_count += 1

results = []
for image_id, path in prediction_paths.items():
    rng = np.random.default_rng([int(seed), int(prediction_hashes[image_id][:8], 16)])
    for category_id, box in find_blocks(load_pixels(path)):
        is_recognized = (box[2] // 3, box[3] // 3) in learned_sizes or rng.random() < 0.1
        if is_recognized and rng.random() > 2 * incorrect_count / len(annotations):
            score = rng.uniform(0.5, 1)
            results.append({"image_id": image_id, "category_id": category_id, "bbox": box, "score": score})
Path(output_path).write_text(json.dumps(results))
