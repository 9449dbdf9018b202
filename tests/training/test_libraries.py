"""Our detectors against the libraries' own trainers, models and predictors."""

import random
import sys
from copy import deepcopy

import numpy as np
import polars as pl
import pytest
import torch
import torchvision
from builders import read_dataset, run_command, write_yolo
from training.helpers import build_image_cache, build_yolo, list_changed_tensors, read_state_dict

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.datasets.content import list_training_images
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.downloads import DOWNLOADS, Download
from synthtrial.detectors.faster_rcnn import FasterRcnn
from synthtrial.detectors.faster_rcnn.network import FasterRcnnNetwork
from synthtrial.training.hardware import configure_hardware
from synthtrial.training.image_cache import ImageCache
from synthtrial.training.loop import Training, save_tensors
from synthtrial.training.prediction import iterate_image_batches, predict_detections

IMPORT_PROGRAM = """
import synthtrial.detectors.yolo.network
from PIL import Image
from ultralytics import utils

print(utils.ONLINE, utils.AUTOINSTALL, Image.open.__module__)
"""


def compute_distance(state, other_state, names):
    return torch.cat([(state[name] - other_state[name]).flatten() for name in names]).norm()


def seed_generators(seed):
    random.seed(seed)
    np.random.seed(seed)


def sort_labels(sample):
    return np.array(sorted(torch.hstack([sample["cls"], sample["bboxes"]]).tolist()))


def convert_to_legacy_name(name):
    """Returns the name that a tensor has in torchvision's COCO file, which an older release wrote."""
    name = name.replace("_blocks.0.0.", "_blocks.0.").replace("head.conv.0.0.", "head.conv.")
    if "fpn" in name:
        name = name.replace(".1.0.", ".1.").replace(".2.0.", ".2.").replace(".3.0.", ".3.")
    return name


@pytest.mark.parametrize("recipe", [{"optimizer": "auto"}, {"optimizer": "SGD", "cos_lr": True}], ids=["auto", "SGD"])
def test_on_the_same_batches_our_loop_produces_the_stock_trainers_weights(tmp_path, monkeypatch, recipe):
    """One comparison covers the loss, optimizer groups, warm-up, schedule, accumulation, clipping and EMA."""
    from ultralytics.models.yolo.detect import DetectionTrainer

    directory = write_yolo(tmp_path / "set", 10, 0)
    (directory / "data.yaml").write_text("train: images\nval: images\nnames: [a, b]\n")
    protocol = {"imgsz": 64, "batch": 4, "epochs": 4, "nbs": 12, "warmup_epochs": 2} | recipe
    network = build_yolo(steps=None, **protocol)
    stock_batches = []
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)

    class StockTrainer(DetectionTrainer):
        def get_model(self, *_, **__):
            return deepcopy(network.model).to(memory_format=torch.channels_last)

        def preprocess_batch(self, batch):
            stock_batches.append({key: batch[key].clone() for key in ("img", "cls", "bboxes", "batch_idx")})
            return super().preprocess_batch(batch | {"img": batch["img"].contiguous(memory_format=torch.channels_last)})

        def build_optimizer(self, *arguments, **options):
            # It must use the same kernels as ours, since Adam would amplify their rounding differences.
            optimizer = super().build_optimizer(*arguments, **options)
            for group in optimizer.param_groups:
                group["fused"] = "betas" in group or None
            return optimizer

        def final_eval(self):
            pass

    options = {"model": "yolov8n.yaml", "data": str(directory / "data.yaml"), "project": str(tmp_path), "device": "cpu"}
    disabled_features = dict.fromkeys(("val", "plots", "amp", "deterministic"), False)
    stock_trainer = StockTrainer(overrides=options | protocol | disabled_features)
    torch.set_num_threads(1)
    initial_state = deepcopy(network.model.state_dict())
    stock_trainer.train()

    monkeypatch.setattr("synthtrial.training.loop.iterate_batches", lambda *_, **__: (batch for batch in stock_batches))
    image_cache = build_image_cache(read_dataset(directory, "ab"))
    hardware = configure_hardware(network.settings, False, 1)
    progress = Training(network, image_cache, 0, hardware, tmp_path / "state").run()
    assert progress.steps == stock_trainer.ema.updates
    stock_state = stock_trainer.ema.ema.state_dict()
    names = [name for name, _ in network.final.named_parameters()]
    update_norm = compute_distance(stock_state, initial_state, names)
    assert compute_distance(stock_state, network.final.state_dict(), names) < 0.001 * update_norm


@pytest.mark.parametrize(
    "recipe",
    [{"mosaic": 0}, {"mixup": 0.5, "degrees": 10}, {"cutmix": 0.5, "bgr": 0.5, "flipud": 0.5}],
    ids=["no mosaic", "mixup", "cutmix"],
)
def test_our_samples_equal_those_of_the_stock_dataset(tmp_path, recipe):
    from ultralytics.data.dataset import YOLODataset

    directory = write_yolo(tmp_path / "set", 5, 0, size=(150, 97))
    network = build_yolo(**recipe)
    network.begin(Budget.from_duration(5, 4, None, 2))
    images = sorted(list_training_images(read_dataset(directory, "ab"), "ab"), key=lambda image: image.path)
    augmenter = network.augmenter(ImageCache(images, 64, 1))
    stock = YOLODataset(str(directory / "images"), 64, "ram", hyp=network.model.args, data={"names": {0: "a", 1: "b"}})
    for index in range(5):
        seed_generators(index)
        expected = stock[index]
        seed_generators(index)
        sample = augmenter.sample(index, remaining_epochs=100)
        assert torch.equal(sample["img"].permute(2, 0, 1), expected["img"])
        assert sort_labels(sample) == pytest.approx(sort_labels(expected), abs=1e-5)


@pytest.mark.parametrize(("image_count", "expected_step_count"), [(19, 51), (86, 154), (781, 1259)])
def test_100_epochs_take_as_many_steps_as_in_ultralytics(image_count, expected_step_count):
    network = build_yolo(steps=None, batch=16)
    budget = Budget.from_duration(image_count, 16, 100, None)
    optimizer = network.begin(budget)
    step_count = 0
    pending_count = 0
    for batch_index in range(budget.batch_count):
        pending_count += 1
        if pending_count >= network.schedule(optimizer, budget, batch_index):
            step_count += 1
            pending_count = 0
    assert step_count == expected_step_count


@pytest.mark.parametrize(("min_batch_count", "expected_batch_count"), [(0, 6), (100, 100)])
def test_the_warm_up_has_the_requested_minimum_length(min_batch_count, expected_batch_count):
    network = build_yolo(steps=None, lrf=1, least_warmup_batches=min_batch_count)
    budget = Budget.from_duration(8, 4, 100, None)
    optimizer = network.begin(budget)
    factors = []
    for batch_index in (expected_batch_count // 2, expected_batch_count - 1, expected_batch_count):
        network.schedule(optimizer, budget, batch_index)
        factors.append(optimizer.param_groups[0]["lr"] / network.settings.lr0)
    assert factors == pytest.approx([0.5, 1 - 1 / expected_batch_count, 1])


def test_ultralytics_loads_our_weights_and_predicts_the_same(tmp_path):
    from ultralytics import YOLO

    dataset = read_dataset(write_yolo(tmp_path / "set", 1, 0, size=(64, 40)), "ab")
    network = build_yolo()
    with torch.no_grad():
        for _ in range(60):  # Without converged BatchNorm statistics, every score would be the same.
            network.model.train()(torch.rand(2, 3, 64, 64))
    save_tensors(network.checkpoint(), tmp_path / "weights.pt")
    detections = predict_detections(network, iterate_image_batches(dataset, 64, 1), 1)
    detections = detections.sort("score", descending=True).head(5)
    (result,) = YOLO(tmp_path / "weights.pt").predict(dataset.images["path"][0], conf=0.001, rect=False)
    expected = result.boxes[(result.boxes.xywhn[:, 2:] > 0).all(dim=1)][:5]
    assert detections["class"].to_list() == [result.names[int(class_index)] for class_index in expected.cls]
    expected_rows = np.column_stack([expected.conf, expected.xywhn])
    assert detections.select("score", *CXCYWH).to_numpy() == pytest.approx(expected_rows, abs=1e-4)


def test_a_pretrained_yolo_keeps_the_body_and_gets_a_head_from_the_seed(tmp_path):
    pretrained = build_yolo(["a", "dog", "cat"], seed=9)
    weights_path = tmp_path / "pretrained.pt"
    save_tensors(pretrained.checkpoint(), weights_path)
    pretrained_state = pretrained.model.state_dict()
    state = build_yolo(weights_path=weights_path, seed=0).model.state_dict()
    other_seed_state = build_yolo(weights_path=weights_path, seed=1).model.state_dict()
    head_name = "model.22.cv3.0.2.weight"
    assert torch.equal(state["model.3.conv.weight"], pretrained_state["model.3.conv.weight"])
    assert not torch.equal(state[head_name], other_seed_state[head_name])
    assert not torch.equal(state[head_name][0], pretrained_state[head_name][0])


def test_the_default_faster_rcnn_is_torchvisions(tmp_path, monkeypatch):
    stock_state = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).state_dict()
    weights_path = tmp_path / "coco.pth"
    # The COCO file has no BatchNorm counters.
    names = [name for name in stock_state if "num_batches" not in name]
    torch.save({convert_to_legacy_name(name): stock_state[name] for name in names}, weights_path)
    monkeypatch.setitem(DOWNLOADS, "resnet50-coco", Download("", "", hash_file(weights_path)))
    settings = FasterRcnn(type="faster_rcnn", imgsz=64).resolved(2)
    model = FasterRcnnNetwork.initial(settings, "ab", weights_path).model
    body_state = {name: tensor for name, tensor in model.state_dict().items() if "box_predictor" not in name}
    assert not list_changed_tensors(body_state, stock_state)
    assert model.roi_heads.box_predictor.cls_score.out_features == 3
    assert model.backbone.body.bn1.eps == 0
    assert model.roi_heads.score_thresh == 0.001
    assert model.roi_heads.detections_per_img == 300
    frozen_modules = {name.split(".")[2] for name, parameter in model.named_parameters() if not parameter.requires_grad}
    assert frozen_modules == {"conv1", "layer1"}
    with pytest.raises(UserError, match=r"coco\.pth.*`backbone`"):
        FasterRcnnNetwork.initial(settings.model_copy(update={"backbone": "resnet18"}), "ab", weights_path)


def test_the_lightweight_faster_rcnn_learns_from_a_resnet_file(trained, tmp_path):
    resnet = torchvision.models.resnet18(zero_init_residual=True)
    torch.save(resnet.state_dict(), tmp_path / "resnet.pth")
    detector = {"type": "faster_rcnn", "backbone": "resnet18", "weights": "resnet.pth"}
    (stage,) = trained(detector | {"imgsz": 64, "batch": 2, "steps": 30})
    losses = pl.read_parquet(stage.curve)["loss"]
    assert losses.tail(5).mean() < 0.7 * losses.head(5).mean()
    assert torch.equal(read_state_dict(stage)["backbone.body.conv1.weight"], resnet.conv1.weight)


def test_importing_ultralytics_keeps_it_offline_and_pillow_unpatched(tmp_path):
    environment = {"HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path), "YOLO_OFFLINE": "false"}
    output = run_command(sys.executable, "-c", IMPORT_PROGRAM, cwd=tmp_path, env=environment)
    assert output.split() == ["False", "False", "PIL.Image"]
    assert not list(tmp_path.rglob("settings.json"))
