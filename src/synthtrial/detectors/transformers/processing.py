"""The image processor of a Hugging Face checkpoint, which decides how its input is resized, padded and normalized."""

from pathlib import Path
from typing import Any

import transformers

from synthtrial.core.errors import UserError
from synthtrial.core.pixels import Pixels


def load_processor(directory: Path, model_type: str, imgsz: int) -> Any:
    """Returns the image processor saved in `directory`, or else the default one of `model_type` at size `imgsz`.

    The class is always the library's own, so no code that the directory names is run.
    """
    is_detr = model_type == "detr"
    processor_class = transformers.DetrImageProcessor if is_detr else transformers.RTDetrImageProcessor
    if not any((directory / name).exists() for name in ("preprocessor_config.json", "processor_config.json")):
        size_keys = ("shortest_edge", "longest_edge") if is_detr else ("height", "width")
        return processor_class(size=dict.fromkeys(size_keys, imgsz))
    # Settings that the file omits have the defaults of the class that saved it.
    config, _ = processor_class.get_image_processor_dict(directory)
    saved_class = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    if saved_class.startswith("Detr"):
        processor_class = transformers.DetrImageProcessor
    elif saved_class.startswith("RTDetr"):
        processor_class = transformers.RTDetrImageProcessor
    elif saved_class:
        raise UserError(
            f"{directory} has an image processor of type {saved_class}. Save a DetrImageProcessor or an "
            "RTDetrImageProcessor with the model, or import its detections with `type: predictions`."
        )
    return processor_class.from_dict(config)


def preprocess_image(processor: Any, image: Pixels) -> tuple[Any, tuple[float, float]]:
    """Returns the model's inputs for `image`, and the fraction of their width and height that is not padding.

    A processor expresses training boxes as fractions of the padded input, so predicted boxes are in that frame too.
    """
    try:
        inputs = processor(image.copy(), input_data_format="channels_last", return_tensors="pt")
    except ValueError as error:
        height, width = image.shape[:2]
        raise UserError(f"The checkpoint's image processor rejects an image of {width} × {height}: {error}") from None
    if "pixel_mask" not in inputs:
        return inputs, (1.0, 1.0)
    mask = inputs["pixel_mask"][0].double()  # The padding is at the right and at the bottom.
    return inputs, (mask[0].mean().item(), mask[:, 0].mean().item())
