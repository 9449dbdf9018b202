"""Trains and predicts one run as a plain torchvision script would. `against_stock.py` starts it.

Only the model comes from synthtrial, so that both arms train the same architecture from the same weights.
"""

import json
import sys
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_tensor

from synthtrial.detectors.faster_rcnn import FasterRcnn
from synthtrial.detectors.faster_rcnn.network import FasterRcnnNetwork

job_path = Path(sys.argv[1])
job = json.loads(job_path.read_text())
train = job["train"]
device = "cpu" if train["device"] == "cpu" else "cuda"
torch.set_num_threads(job["threads"])
torch.manual_seed(train["seed"])
settings = FasterRcnn.model_validate(job["settings"]).resolved(len(job["classes"]))
model = FasterRcnnNetwork.initial(settings, job["classes"], Path(job["weights"])).model.to(device)


def load_image(path: Path) -> torch.Tensor:
    return to_tensor(Image.open(path).convert("RGB")).to(device)


def load_batch(paths: list[Path]) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
    """Returns the images in `paths`, flipped at random, and their targets."""
    images = []
    targets = []
    for path in paths:
        image = load_image(path)
        values = (path.parents[1] / "labels" / f"{path.stem}.txt").read_text().split()
        labels = torch.tensor([*map(float, values)], device=device).reshape(-1, 5)
        if torch.rand(1) < 0.5:
            image = image.flip(-1)
            labels[:, 1] = 1 - labels[:, 1]
        size_whwh = torch.tensor(image.shape[:0:-1] * 2, device=device)
        boxes = box_convert(labels[:, 1:] * size_whwh, "cxcywh", "xyxy")
        images.append(image)
        targets.append({"boxes": boxes, "labels": labels[:, 0].long() + 1})
    return images, targets


loader = DataLoader(sorted(Path(job["images"]["own"]).iterdir()), train["batch"], shuffle=True, collate_fn=load_batch)
trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
step_count = train["epochs"] * len(loader)
optimizer = torch.optim.AdamW(trainable_parameters, settings.lr0, weight_decay=settings.weight_decay)
warmup = torch.optim.lr_scheduler.LinearLR(optimizer, min(20 / step_count, 1), total_iters=max(step_count // 20 - 1, 1))
decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
for _ in range(train["epochs"]):
    for images, targets in loader:
        optimizer.zero_grad()
        sum(model(images, targets).values()).backward()
        optimizer.step()
        warmup.step()
        decay.step()
torch.save(model.state_dict(), "last.pt")

model.eval().requires_grad_(False)
rows = []
for set_name, image_directory in job["images"].items():
    for path in Path(image_directory).iterdir():
        image = load_image(path)
        (result,) = model([image])
        boxes = box_convert(result["boxes"].cpu(), "xyxy", "cxcywh") / torch.tensor(image.shape[:0:-1] * 2)
        detections = zip(result["labels"].tolist(), result["scores"].tolist(), boxes.tolist(), strict=True)
        rows += [(set_name, int(path.stem), label - 1, score, *box) for label, score, box in detections]
job_path.with_name("detections.json").write_text(json.dumps(rows))
