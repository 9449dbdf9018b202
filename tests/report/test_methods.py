"""The numbers in a detector's methods text are those of the model and the schedule that training built."""

import json
import re

import pytest
from builders import TINY_YOLO
from detectors.test_transformers import build_transformer_detector
from evaluation.test_limits import LIGHT_RCNN

from synthtrial.detectors import DETECTOR_TYPES
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.faster_rcnn import FasterRcnn
from synthtrial.detectors.faster_rcnn.models import build_model
from synthtrial.detectors.faster_rcnn.network import FasterRcnnNetwork
from synthtrial.detectors.yolo import Ultralytics
from synthtrial.detectors.yolo.network import Yolo

IMAGE_COUNT = 10


def extract_numbers(text, start, end=r"\.( |$)"):
    """Returns the numbers in `text` between the patterns `start` and `end`."""
    passage = re.search(f"{start}(.*?){end}", text)[1]
    return [float(number.replace(",", "")) for number in re.findall(r"\b\d[\d,]*(?:\.\d+)?", passage)]


def make_record(settings, facts=None):
    """Returns a record of `settings`. Without `facts` it has the fields of release 0.2."""
    versions = {"synthtrial": "0.1.0", "torch": "2.14.1+cu130", settings.library[1]: "1.0"}
    record = {"settings": settings.model_dump(mode="json"), "images": IMAGE_COUNT, "steps": 1, "versions": versions}
    record |= {"device": "cpu", "device_name": "CPU", "precision": "fp32", "weights_sha256": "0"}
    if facts is None:
        del record["settings"]["max_objects"]
        return record
    return record | {"model": facts}


def describe_detector(settings, *records):
    spec = settings.model_dump(mode="json") | {"resolved_max_objects": [settings.max_objects or 0]}
    return type(settings).describe_methods("net", spec, [list(records)])


def compute_learning_rates(network):
    """Returns the learning rate of each batch, as a fraction of `lr0`."""
    settings = network.settings
    budget = Budget.from_duration(IMAGE_COUNT, settings.batch, settings.epochs, settings.steps)
    optimizer = network.begin(budget)
    rates = []
    for batch in range(budget.batch_count):
        network.schedule(optimizer, budget, batch)
        rates.append(optimizer.param_groups[0]["lr"] / settings.lr0)
    return rates


@pytest.mark.parametrize("object_count", [3, 600])
@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_faster_rcnn_is_described_as_it_is_built(backbone, object_count):
    settings = FasterRcnn(type="faster_rcnn", backbone=backbone, imgsz=160).resolved(2).fit_limits(object_count, None)
    network = FasterRcnnNetwork(settings, "ab", build_model(settings, 2, 1e-5))
    text = describe_detector(settings, make_record(settings, network.get_model_facts()))
    rpn = network.model.rpn
    heads = network.model.roi_heads
    anchors = rpn.anchor_generator
    assert extract_numbers(text, "anchors had") == [*(size for (size,) in anchors.sizes), *anchors.aspect_ratios[0]]
    assert extract_numbers(text, "It had a") == [
        network.model.backbone.out_channels,
        *heads.box_roi_pool.output_size,
        heads.box_head.fc7.out_features,
    ]
    assert extract_numbers(text, "In training") == [
        rpn._pre_nms_top_n["training"],
        rpn._post_nms_top_n["training"],
        rpn.fg_bg_sampler.batch_size_per_image,
        heads.fg_bg_sampler.batch_size_per_image,
    ]
    expected = [rpn._pre_nms_top_n["testing"], rpn._post_nms_top_n["testing"], heads.nms_thresh]
    assert extract_numbers(text, "In prediction") == expected
    assert extract_numbers(text, "detect up to") == [network.detection_limit]
    frozen = {name.split(".")[2] for name, value in network.model.named_parameters() if not value.requires_grad}
    assert set(re.findall(r"(?:conv|layer)\d", text)) == frozen


@pytest.mark.parametrize(
    "options", [{"steps": 140}, {"steps": 60, "milestones": [33, 200]}, {"steps": None, "epochs": 20}]
)
def test_the_schedule_of_faster_rcnn_is_the_one_that_runs(options):
    settings = FasterRcnn(**LIGHT_RCNN | {"cos_lr": False} | options).resolved(2)
    rates = compute_learning_rates(FasterRcnnNetwork.initial(settings, "ab", None))
    batches_per_unit = 1 if settings.steps else IMAGE_COUNT / settings.batch
    warmup = rates.index(1) + 1
    drops = [batch for batch in range(warmup, len(rates)) if rates[batch] < rates[batch - 1]]
    described_warmup, factor, *described_drops = extract_numbers(
        describe_detector(settings, make_record(settings)), "Schedule:"
    )
    assert described_warmup * batches_per_unit == warmup
    assert factor == pytest.approx(rates[drops[0]])
    assert [drop * batches_per_unit for drop in described_drops] == drops


@pytest.mark.parametrize("options", [{"freeze": "backbone"}, {"least_warmup_batches": 50, "model": "yolo26n.yaml"}])
def test_yolo_is_described_as_it_is_built(options):
    settings = Ultralytics(**TINY_YOLO | {"steps": 200, "lrf": 1} | options).resolved(2)
    network = Yolo.initial(settings, "ab", None)
    rates = compute_learning_rates(network)
    text = describe_detector(settings, make_record(settings, network.get_model_facts()))
    frozen = [layer for layer in network.model.model if not layer.training]
    assert extract_numbers(text, "Schedule:") == [rates.index(1), 1]
    assert extract_numbers(text, "Frozen:") == ([len(frozen)] if frozen else [])
    assert extract_numbers(text, "strides of") == network.model.stride.tolist()
    assert extract_numbers(text, "switched off after") == [180]
    assert extract_numbers(text, "allowed up to") == [network.detection_limit]
    assert ("IoU 0.7" in text) != network.model.end2end


def test_every_stage_of_a_transformer_is_described(trained, tmp_path):
    settings = build_transformer_detector(tmp_path, "detr", steps=1)
    stages = [{"train": "first"}, {"train": "second", "steps": 2, "lr_scale": 0.5, "freeze": "backbone"}]
    stored_stages = trained(settings, {"plain": {"train": "first"}, "staged": {"stages": stages}})
    records = [json.loads(stage.record.read_bytes()) for stage in stored_stages]
    text = DETECTOR_TYPES["transformers"].describe_methods("net", records[0]["settings"], [records])
    first_stage, second_stage = text.split("Stage 2")
    assert extract_numbers(first_stage, "initial learning rate", ", ") == [0.0001]
    assert "5e-05" in second_stage
    assert extract_numbers(second_stage, "Trained parameters:") < extract_numbers(first_stage, "Trained parameters:")
    assert extract_numbers(text, "It had") == [10, 10]
    assert "random weights" in text


def test_a_record_of_release_0_2_is_described_with_the_limits_that_it_had():
    settings = FasterRcnn(type="faster_rcnn", backbone="resnet18").resolved(2)
    text = describe_detector(settings, make_record(settings))
    assert extract_numbers(text, "detect up to") == [64]
    assert "synthtrial 0.2.0" in text
    assert "300" not in text
