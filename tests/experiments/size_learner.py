"""A `command` detector for one red square per image. It mostly detects those of a size that it was trained on."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

train_directory, image_directory, output_path, seed = sys.argv[1:]
training_set = json.loads(Path(train_directory, "annotations.json").read_text())
prediction_set = json.loads(Path(image_directory, "annotations.json").read_text())
training_widths = np.array([annotation["bbox"][2] for annotation in training_set["annotations"]])
results = []
for image in prediction_set["images"]:
    pixels = np.asarray(Image.open(Path(image_directory, image["file_name"])).convert("RGB"), int)
    rows, columns = np.nonzero(pixels[..., 0] > pixels[..., 1] + 100)
    box = [int(value) for value in (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)]
    is_trained_size = (abs(training_widths - box[2]) < 3).any()
    rng = np.random.default_rng([int(seed), image["id"], int(training_widths.sum())])
    if rng.random() < (0.95 if is_trained_size else 0.15):
        results.append({"image_id": image["id"], "category_id": 1, "bbox": box, "score": rng.uniform(0.5, 1)})
Path(output_path).write_text(json.dumps(results))
