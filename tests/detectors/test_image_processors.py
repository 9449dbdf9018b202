"""A Hugging Face checkpoint is evaluated as its own image processor prescribes."""

import json

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch
from builders import read_dataset, write_yolo
from detectors.test_transformers import build_transformer_detector
from PIL import Image

from synthtrial.core.boxes import CXCYWH, to_cxcywh
from synthtrial.core.errors import UserError
from synthtrial.detectors.transformers import Transformers
from synthtrial.detectors.transformers.network import TransformersNetwork, transformers

LETTERBOX = {"size": {"max_height": 96, "max_width": 96}, "do_pad": True, "pad_size": {"height": 96, "width": 128}}
PROCESSORS = {
    "detr-aspect-ratio": ("detr", {"size": {"shortest_edge": 80, "longest_edge": 200}}),
    "detr-padded": ("detr", LETTERBOX),
    "detr-bicubic": ("detr", {"size": {"height": 64, "width": 96}, "resample": 3, "image_mean": [0.1, 0.5, 0.9]}),
    "rt_detr-stretched": ("rt_detr", {"size": {"height": 96, "width": 96}}),
    "rt_detr_v2-padded": ("rt_detr_v2", LETTERBOX | {"do_normalize": True}),
    "d_fine-padded": ("d_fine", LETTERBOX | {"rescale_factor": 1 / 128}),
}


def save_checkpoint(directory, model_type, processor_options=None):
    """Saves a model with the classes a, b and c, whose output depends visibly on its input."""
    torch.manual_seed(0)
    settings = build_transformer_detector(directory, model_type)
    config = transformers.AutoConfig.from_pretrained(settings["model"], id2label=dict(enumerate("abc")))
    model = transformers.AutoModelForObjectDetection.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(settings["model"])
    if processor_options is not None:
        processor_class = transformers.DetrImageProcessor if model_type == "detr" else transformers.RTDetrImageProcessor
        processor_class(**processor_options).save_pretrained(settings["model"])
    return settings | {"checkpoints": settings["model"]}


def predict_with_library(directory, image):
    """Returns the library's detections as rows of score, cx, cy, w, h, in fractions of `image`."""
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    model = transformers.AutoModelForObjectDetection.from_pretrained(directory).eval()
    # The training label of a box around the whole image shows the frame of the model's boxes.
    box = {"bbox": [0, 0, *image.size], "category_id": 0, "area": 1}
    inputs = processor(image, annotations={"image_id": 0, "annotations": [box]}, return_tensors="pt")
    _, _, width, height = inputs.pop("labels")[0]["boxes"][0].tolist()
    with torch.no_grad():
        (result,) = processor.post_process_object_detection(model(**inputs), 0.001, [(1 / height, 1 / width)])
    rows = np.column_stack([result["scores"], to_cxcywh(result["boxes"].double().numpy().clip(0, 1))])
    return rows[(rows[:, 3:] > 0).all(axis=1)]


@pytest.mark.parametrize("case", PROCESSORS)
def test_stored_detections_equal_those_of_the_library(trained, tmp_path, case):
    settings = save_checkpoint(tmp_path, *PROCESSORS[case])
    test_set = read_dataset(write_yolo(tmp_path / "wide", 2, 5, size=(150, 70)), "ab")
    (stage,) = trained(settings, {"old": {}}, {"held": test_set}, classes=list("abc"))
    stored = pl.read_parquet(next((stage.directory / "detections").glob("*.parquet")))
    for path, sha256 in test_set.images["path", "sha256"].rows():
        expected = predict_with_library(settings["model"], Image.open(path))
        assert len(expected)
        assert stored.filter(sha256=sha256).select("score", *CXCYWH).to_numpy() == pytest.approx(expected, abs=1e-4)


def load_checkpoint(settings):
    values = Transformers(**settings | {"model": str(settings["model"])})
    return TransformersNetwork.existing(values, list("abc"), settings["checkpoints"])


def test_a_detr_without_a_processor_keeps_the_aspect_ratio(tmp_path):
    network = load_checkpoint(save_checkpoint(tmp_path, "detr"))
    assert network.processor(Image.new("RGB", (200, 100)), return_tensors="pt")["pixel_values"].shape[2:] == (32, 64)


def test_a_processor_file_of_an_old_library_version_is_followed(tmp_path):
    settings = save_checkpoint(tmp_path, "detr")
    config = {"feature_extractor_type": "DetrFeatureExtractor", "size": 50, "max_size": 80}
    (settings["model"] / "preprocessor_config.json").write_text(json.dumps(config))
    inputs = load_checkpoint(settings).processor(Image.new("RGB", (200, 100)), return_tensors="pt")
    assert inputs["pixel_values"].shape[2:] == (40, 80)


def test_a_checkpoint_without_the_class_head_is_rejected(tmp_path):
    settings = save_checkpoint(tmp_path, "detr", {})
    path = settings["model"] / "model.safetensors"
    state = {name: tensor for name, tensor in safetensors.torch.load_file(path).items() if "class" not in name}
    safetensors.torch.save_file(state, path)
    with pytest.raises(UserError, match="class_labels_classifier"):
        load_checkpoint(settings)


def test_predictions_on_stretched_images_are_not_reused():
    settings = Transformers(type="transformers", model="lab/model", checkpoints="/models/old")
    assert settings.get_protocol() != settings.model_copy(update={"checkpoints": None}).get_protocol()
