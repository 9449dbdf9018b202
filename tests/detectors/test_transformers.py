"""DETR, RT-DETR and D-FINE, from small configs."""

import json

import numpy as np
import pytest
import torch
from training.helpers import assert_same_detections, inject_sigterm, list_changed_tensors, read_record, read_state_dict

from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.detectors.transformers import Transformers
from synthtrial.detectors.transformers.network import TransformersNetwork, transformers

SMALL = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
SMALL |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 10, "dropout": 0.1}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 16, 16], "depths": [1] * 4, "layer_type": "basic"}
HYBRID = SMALL | {"encoder_hidden_dim": 32, "encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3}
HYBRID |= {"backbone_config": RESNET | {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4]}, "num_denoising": 8}
CONFIGS = {
    "detr": SMALL | {"backbone_config": RESNET | {"model_type": "resnet", "out_indices": [4]}},
    "rt_detr": HYBRID,
    "rt_detr_v2": HYBRID,
    "d_fine": HYBRID,
}
all_model_types = pytest.mark.parametrize("model_type", CONFIGS)


def build_transformer_detector(directory, model_type, with_weights=False, **keys):
    """Saves a small model in `directory`, and returns the settings of a detector that starts from it."""
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(CONFIGS[model_type])), num_labels=3)
    model_or_config = transformers.AutoModelForObjectDetection.from_config(config) if with_weights else config
    model_or_config.save_pretrained(directory / "model")
    return {
        "type": "transformers",
        "model": directory / "model",
        "imgsz": 64,
        "batch": 2,
        "steps": 4,
        "device": "cpu",
    } | keys


def build_network(detector):
    settings = Transformers(**detector | {"model": str(detector["model"])}).resolved(2)
    return TransformersNetwork.initial(settings, "ab", settings.initial)


def update_config(detector, overrides):
    path = detector["model"] / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


@all_model_types
def test_seeds_are_paired_and_a_stopped_run_resumes_exactly(trained, tmp_path, monkeypatch, model_type):
    detector = build_transformer_detector(tmp_path, model_type)
    record, other_record = map(read_record, trained(detector, {"one": {"train": "first"}, "two": {"train": "second"}}))
    assert record["init_sha256"] == other_record["init_sha256"]
    assert record["weights_sha256"] != other_record["weights_sha256"]

    inject_sigterm(monkeypatch, batch_index=1)
    with pytest.raises(UserError, match="2 of 4"):
        trained(detector, results_name="stopped")
    (resumed,) = trained(detector, results_name="stopped")
    assert hash_file(resumed.weights) == record["weights_sha256"]


@all_model_types
def test_predictions_equal_those_of_the_librarys_processor(tmp_path, model_type):
    network = build_network(build_transformer_detector(tmp_path, model_type, with_weights=True))
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    processor_class = transformers.DetrImageProcessor if model_type == "detr" else transformers.RTDetrImageProcessor
    processor = processor_class(size={"height": 64, "width": 64})
    with torch.no_grad():
        (rows,) = network.predict([image])
        output = network.model(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, threshold=0, target_sizes=[(1, 1)])
    assert np.allclose(rows, np.column_stack([expected["boxes"], expected["scores"], expected["labels"]]), atol=1e-4)


@all_model_types
def test_pretrained_weights_are_kept_except_for_the_class_head(tmp_path, model_type):
    network = build_network(build_transformer_detector(tmp_path, model_type, with_weights=True))
    pretrained_state = transformers.AutoModelForObjectDetection.from_pretrained(tmp_path / "model").state_dict()
    changed_names = list_changed_tensors(network.model.state_dict(), pretrained_state)
    assert changed_names
    assert all("class" in name or "score" in name for name in changed_names)


def test_a_frozen_backbone_is_unchanged_and_a_checkpoint_reproduces_the_detections(trained, tmp_path):
    detector = build_transformer_detector(tmp_path, "rt_detr")
    regimes = {"one": {"train": "first"}, "two": {"stages": [{"train": "first"}, {"train": "second", "freeze": True}]}}
    pretrained, fine_tuned = trained(detector, regimes)
    changed_names = list_changed_tensors(read_state_dict(pretrained), read_state_dict(fine_tuned))
    assert changed_names
    assert not any(".backbone." in name for name in changed_names)
    (evaluated,) = trained(detector | {"checkpoints": pretrained.weights}, {"old": {}}, results_name="later")
    assert_same_detections(evaluated, pretrained)


@pytest.mark.parametrize(
    ("overrides", "expected_pattern"),
    [
        ({"model_type": "bert"}, "model_type 'bert'"),
        ({"decoder_layers": 3}, r"config\.json.*decoder\.layers\.2"),
        ({"d_model": "x"}, "model directory"),
    ],
)
def test_an_invalid_model_directory_is_rejected(tmp_path, overrides, expected_pattern):
    detector = build_transformer_detector(tmp_path, "detr", with_weights=True)
    update_config(detector, overrides)
    with pytest.raises(UserError, match=expected_pattern) as raised:
        build_network(detector)
    assert str(detector["model"]) in str(raised.value)


def test_neither_pickled_weights_nor_code_in_the_model_directory_is_run(tmp_path):
    detector = build_transformer_detector(tmp_path, "detr")
    (detector["model"] / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    update_config(detector, {"auto_map": {"AutoConfig": "own.Config", "AutoModelForObjectDetection": "own.Model"}})
    torch.save(build_network(detector).model.state_dict(), detector["model"] / "pytorch_model.bin")
    with pytest.raises(UserError, match="safetensors"):
        build_network(detector)
    assert not (tmp_path / "ran").exists()
