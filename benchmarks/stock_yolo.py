"""Trains and predicts one run as a plain Ultralytics script would. `against_stock.py` starts it."""

import json
import sys
from pathlib import Path

from ultralytics import YOLO

job_path = Path(sys.argv[1])
job = json.loads(job_path.read_text())
model = YOLO(job["settings"]["model"])
model.train(**job["train"])
model = YOLO(model.trainer.last)
predict_options = {
    "conf": 0.001,
    "iou": job["settings"]["iou"],
    "rect": False,  # Inputs are square, as in training. The default, narrower padding would lower this baseline's mAP.
    "device": job["train"]["device"],
    "verbose": False,
}
rows = []
for set_name, image_directory in job["images"].items():
    for result in model.predict(image_directory, stream=True, batch=16, **predict_options):
        image_index = int(Path(result.path).stem)
        boxes = zip(result.boxes.cls.tolist(), result.boxes.conf.tolist(), result.boxes.xywhn.tolist(), strict=True)
        rows += [(set_name, image_index, int(class_index), score, *box) for class_index, score, box in boxes]
job_path.with_name("detections.json").write_text(json.dumps(rows))
