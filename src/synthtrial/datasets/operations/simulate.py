"""The operation `simulate` generates scenes with exact bounding boxes."""

import re

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import UserError, format_list
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.imaging.contact_sheet import draw_contact_sheet
from synthtrial.datasets.imaging.labeled_image import Row
from synthtrial.datasets.imaging.output import CONTACT_SHEET_FILE, save_image
from synthtrial.datasets.simulation import simulate_scene
from synthtrial.datasets.simulation.piles import MATERIALS
from synthtrial.study.simulation import Simulate


def build_dataset(spec: Simulate, context: Context) -> Dataset:
    """Returns `spec.n` images of the domain `spec.domain`, and saves a contact sheet of them."""
    class_by_material = _map_materials_to_classes(context)

    def render_image(index: int) -> tuple[Row, list[Row]]:
        scene = simulate_scene(spec.domain, spec.seed, index, spec.size)
        image = save_image(scene.pixels, f"{index:05d}", context)
        label = {"image_id": image["image_id"], "class": class_by_material[scene.material]}
        boxes = [label | dict(zip(CXCYWH, box, strict=True)) for box in scene.cxcywh.tolist()]
        return image | {"scene": scene.layout, "material": scene.material}, boxes

    rendered = context.map_parallel(render_image, range(spec.n))
    image_rows = [image for image, _ in rendered]
    box_rows = [box for _, boxes in rendered for box in boxes]
    dataset = Dataset.from_tables(pl.DataFrame(image_rows), pl.DataFrame(box_rows))
    draw_contact_sheet(dataset, context.directory / CONTACT_SHEET_FILE)
    return dataset


def _map_materials_to_classes(context: Context) -> dict[str, str]:
    classes = context.classes or ("pile",)
    if len(classes) == 1:
        return dict.fromkeys(MATERIALS, classes[0])
    by_material = {re.sub(r"[ -]", "_", name.casefold()): name for name in classes}
    if len(classes) == len(MATERIALS) and set(by_material) == set(MATERIALS):
        return by_material
    raise UserError(
        f"`simulate` draws piles, which cannot be labeled as {format_list(classes)}. "
        f"Give the study one class, such as `classes: [pile]`, or the four materials: {format_list(MATERIALS)}."
    )
