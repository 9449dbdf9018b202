"""A small center-point detector in plain PyTorch, as an example of a `command`. It does not import synthtrial."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

IMAGE_SIZE = 96
GRID_SIZE = 12
BATCH_SIZE = 16
CONVOLUTIONS = ((16, 2, 1), (32, 2, 1), (48, 2, 1), (48, 1, 2), (48, 1, 3))  # output channels, stride, dilation


def load_dataset(directory: Path) -> tuple[dict, torch.Tensor]:
    """Returns the COCO annotations in `directory`, and its images as one NCHW tensor."""
    coco = json.loads((directory / "annotations.json").read_text())
    paths = [directory / image["file_name"] for image in coco["images"]]
    images = [Image.open(path).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE)) for path in paths]
    return coco, torch.tensor(np.stack(images)).permute(0, 3, 1, 2)


def build_targets(coco: dict) -> torch.Tensor:
    """Returns a grid for each image. The cell at an object's center holds its offset, size and one-hot class."""
    index_by_id = {image["id"]: index for index, image in enumerate(coco["images"])}
    targets = torch.zeros(len(index_by_id), GRID_SIZE, GRID_SIZE, 4 + len(coco["categories"]))
    for annotation in coco["annotations"]:
        index = index_by_id[annotation["image_id"]]
        image = coco["images"][index]
        corner, size = torch.tensor(annotation["bbox"]).view(2, 2) / torch.tensor([image["width"], image["height"]])
        center = ((corner + size / 2) * GRID_SIZE).clamp(max=GRID_SIZE - 0.001)
        x, y = center.long()
        targets[index, y, x, :4] = torch.cat([center % 1, size])
        targets[index, y, x, 3 + annotation["category_id"]] = 1  # Category ids start at 1.
    return targets


def build_model(output_channels: int) -> nn.Module:
    layers = []
    in_channels = 3
    for channels, stride, dilation in CONVOLUTIONS:
        convolution = nn.Conv2d(in_channels, channels, 3, stride, padding=dilation, dilation=dilation)
        layers += [convolution, nn.BatchNorm2d(channels), nn.ReLU()]
        in_channels = channels
    return nn.Sequential(*layers, nn.Conv2d(in_channels, output_channels, 1))


def train_model(images: torch.Tensor, targets: torch.Tensor, step_count: int, device: str) -> nn.Module:
    model = build_model(targets.shape[3]).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=step_count)
    for _ in range(step_count):
        indices = torch.randint(len(images), (BATCH_SIZE,))
        output = model(images[indices].to(device) / 255).permute(0, 2, 3, 1)
        target = targets[indices].to(device)
        is_center = target[..., 4:].amax(3) > 0
        loss = functional.binary_cross_entropy_with_logits(output[..., 4:], target[..., 4:], reduction="sum")
        loss += 5 * (output[..., :4].sigmoid() - target[..., :4])[is_center].abs().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return model.cpu().eval()


def detect_objects(model: nn.Module, pixels: torch.Tensor, image: dict) -> list[dict]:
    """Returns a COCO result for each local maximum of the class scores in `pixels`, which belong to `image`."""
    output = model(pixels[None] / 255)[0].detach().sigmoid()
    image_wh = torch.tensor([image["width"], image["height"]])
    scores = output[4:]
    results = []
    for class_index, y, x in (scores == functional.max_pool2d(scores, 3, 1, 1)).nonzero().tolist():
        size = output[2:4, y, x] * image_wh
        corner = (torch.tensor([x, y]) + output[:2, y, x]) / GRID_SIZE * image_wh - size / 2
        bbox = torch.cat([corner, size]).tolist()
        score = scores[class_index, y, x].item()
        results.append({"image_id": image["id"], "category_id": class_index + 1, "bbox": bbox, "score": score})
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "images", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_coco, train_images = load_dataset(arguments.train)
    model = train_model(train_images, build_targets(train_coco), arguments.steps, device)
    test_coco, test_images = load_dataset(arguments.images)
    results = []
    for pixels, image in zip(test_images, test_coco["images"], strict=True):
        results += detect_objects(model, pixels, image)
    arguments.out.write_text(json.dumps({"images": test_coco["images"], "annotations": results}))


if __name__ == "__main__":
    main()
