"""The methods text of YOLO models."""

from typing import Any

from synthtrial.core.errors import join_with_and
from synthtrial.detectors.methods import NetworkMethods, TrainedStage, describe_warmup, format_count
from synthtrial.detectors.yolo import MAX_GRADIENT_NORM


class YoloMethods(NetworkMethods):
    """Writes the methods text of an Ultralytics detector."""

    def describe_architecture(self) -> str:
        settings = self.stages[0].settings
        strides = self._get_fact("strides")
        head = "It was anchor-free."
        if strides:
            head = f"Its head was anchor-free, with strides of {join_with_and(strides)} px."
        return (
            f"{head} The loss gains were box {settings.box:g}, cls {settings.cls:g} and dfl {settings.dfl:g}, and a "
            "checkpoint held the exponential moving average of the weights."
        )

    def describe_optimizer(self, stage: TrainedStage) -> str:
        text = f"{super().describe_optimizer(stage)}, with the gradient norm clipped at {MAX_GRADIENT_NORM:g}"
        accumulation = min(stage.settings.get_accumulation(), stage.budget.batch_count)
        if accumulation > 1:
            text += f" and gradients accumulated over up to {accumulation} batches"
        return text

    def describe_schedule(self, stage: TrainedStage) -> str:
        settings = stage.settings
        batch_count = settings.get_warmup_batches(stage.budget)
        if batch_count == settings.least_warmup_batches and not settings.steps:
            duration = f"{batch_count:,} batches"
        else:
            duration = stage.format_duration(batch_count / stage.budget.batches_per_epoch)
        decay = f"{'cosine' if settings.cos_lr else 'linear'} decay to {settings.lrf:g} times the initial learning rate"
        return describe_warmup(duration if batch_count else None, decay)

    def describe_frozen_layers(self, stage: TrainedStage) -> str:
        layer_count = stage.facts.get("frozen_layer_count", stage.settings.freeze)
        if not layer_count:
            return "no layers"
        layers = "the backbone" if layer_count == "backbone" else f"the first {format_count(layer_count, 'layer')}"
        return f"{layers}, including BatchNorm statistics"

    def describe_augmentation(self, stage: TrainedStage) -> str:
        settings = stage.settings
        text = super().describe_augmentation(stage)
        blends = [name for name in ("mosaic", "mixup", "cutmix") if getattr(settings, name)]
        closing_epoch = max(stage.budget.epoch_count - settings.close_mosaic, 0)
        if blends and stage.budget.get_first_batch(closing_epoch) < stage.budget.batch_count:
            text += f", with {join_with_and(blends)} switched off after {stage.format_boundary(closing_epoch)}"
        return text

    def describe_prediction(self) -> str:
        settings = self.prediction_settings[0]
        suppression = f"non-maximum suppression at IoU {settings.iou:g}"
        if settings.multi_label:
            suppression = f"multi-label {suppression}"
        sentences = {
            False: f"Prediction used {suppression}.",
            True: "Its end-to-end head used no non-maximum suppression.",
            None: f"Unless its head was end-to-end, prediction used {suppression}.",
        }
        sentence = sentences[self._get_fact("is_end_to_end")]
        cell_count = sum((settings.imgsz // stride) ** 2 for stride in self._get_fact("strides") or ())
        if cell_count and all(cell_count < settings.max_detections for settings in self.prediction_settings):
            return f"{sentence} Its grid allowed up to {cell_count:,} boxes per image."
        return f"{sentence} {super().describe_prediction()}"

    def _get_fact(self, name: str) -> Any:
        """Returns the fact `name` of the architecture, which all runs share, or None if no record has it."""
        return next((stage.facts[name] for stage in self.stages if name in stage.facts), None)
