"""The methods text of detection transformers."""

from synthtrial.detectors.methods import NetworkMethods, TrainedStage, describe_warmup, join_alternatives
from synthtrial.detectors.transformers import HEAD_LR_SCALE, MAX_GRADIENT_NORM


class TransformersMethods(NetworkMethods):
    """Writes the methods text of a `transformers` detector."""

    def describe_architecture(self) -> str:
        sentence = "Images were stretched to a square."
        facts = next((stage.facts for stage in self.stages if stage.facts), None)
        if not facts:
            return sentence
        is_pretrained = all(stage.facts.get("is_pretrained", True) for stage in self.stages)
        initialization = "pretrained" if is_pretrained else "random"
        return f"It was of type {facts['model_type']} and started from {initialization} weights. {sentence}"

    def describe_optimizer(self, stage: TrainedStage) -> str:
        return (
            f"{super().describe_optimizer(stage)}, with {stage.settings.backbone_lr_scale:g} times that rate for the "
            f"backbone, {HEAD_LR_SCALE:g} times for the class head, and the gradient norm clipped at "
            f"{MAX_GRADIENT_NORM:g}"
        )

    def describe_schedule(self, stage: TrainedStage) -> str:
        return describe_warmup(stage.format_warmup(None), "cosine decay to zero")

    def describe_frozen_layers(self, stage: TrainedStage) -> str:
        if stage.settings.freeze:
            return "the backbone, including BatchNorm statistics"
        if "frozen_backbone_fraction" not in stage.facts:
            return "what the library freezes for this architecture"
        return f"{stage.facts['frozen_backbone_fraction']:.1%} of the backbone's parameters, as the library sets it"

    def describe_prediction(self) -> str:
        if not all(stage.facts for stage in self.stages) or not self.stages:
            return (
                f"{self._describe_preprocessing()}It kept as many detections per image as it had queries, and at most "
                f"{self.format_max_detections()}, without non-maximum suppression."
            )
        query_counts = sorted({run_records[-1]["model"]["query_count"] for run_records in self.records})
        queries = join_alternatives(f"{count:,}" for count in query_counts)
        max_detections = max(settings.max_detections for settings in self.prediction_settings)
        limits = join_alternatives(f"{min(count, max_detections):,}" for count in query_counts)
        return (
            f"It had {queries} queries, and kept up to {limits} detections per image without non-maximum suppression."
        )

    def _describe_preprocessing(self) -> str:
        if self.records:
            return ""
        stretched = f"stretched to a square of {self.spec['imgsz']} px"
        if "max_objects" not in self.spec:  # Releases before 0.3 had no such setting, and ignored the processor.
            return f"Images were {stretched}. "
        return f"Images were prepared by the checkpoint's image processor or, for a run's weights.pt, {stretched}. "
