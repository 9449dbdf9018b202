"""Builds small datasets as annotation tools export them.

An `export_*` function takes the boxes of each image by file name, and returns the content of each file by path.
"""

import csv
import io
import json
import zlib
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

from synthtrial.datasets.context import Context
from synthtrial.datasets.operations import read
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.reading import Read

SIZE = (80, 60)
CAT = ("cat", 8, 6, 40, 36)  # class, left, top, right, bottom
CAT_ROW = ("cat", 0.3, 0.35, 0.4, 0.5)  # the same box as normalized cx, cy, w, h
DOG = ("dog", 40, 30, 80, 60)
YOLO_ROW = "0 0.3 0.35 0.4 0.5\n"
EXIF_ORIENTATION_TAG = 274


def write_image(path, size=SIZE, seed=None, orientation=None):
    """Writes a random image to `path`. By default its content depends on the end of the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32(str(path.parts[-3:]).encode()) if seed is None else seed)
    exif = Image.Exif()
    if orientation:
        exif[EXIF_ORIENTATION_TAG] = orientation
    Image.fromarray(rng.integers(0, 255, (6, 8, 3), dtype=np.uint8)).resize(size).save(path, exif=exif)
    return path


def write_files(root, files):
    """Writes `files`, a mapping from paths to text or bytes, below `root`. The content None stands for an image."""
    for name, content in files.items():
        path = root / name
        if content is None:
            write_image(path)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def load_dataset(path, classes=None, threads=1, **options):
    return read.build_dataset(Read(read=path, **options), Context("d", classes, DatasetStore(Path()), threads))


def get_box_rows(dataset):
    rows = dataset.boxes.select("class", "cx", "cy", "w", "h").rows()
    return [(name, *np.round(box, 9)) for name, *box in rows]


def get_finding_locations(dataset, severity):
    """Returns the kind, the file name and the line of each finding of `severity`."""
    findings = [finding for finding in dataset.findings if finding.severity == severity]
    return [(finding.kind, finding.file and Path(finding.file).name, finding.line) for finding in findings]


def get_class_names(labels):
    return sorted({box[0] for boxes in labels.values() for box in boxes})


def export_yolo(labels, size=SIZE):
    names = get_class_names(labels)
    width, height = size
    files = {"classes.txt": "\n".join(names)}
    for image, boxes in labels.items():
        rows = []
        for name, left, top, right, bottom in boxes:
            center = f"{(left + right) / 2 / width} {(top + bottom) / 2 / height}"
            rows.append(f"{names.index(name)} {center} {(right - left) / width} {(bottom - top) / height}\n")
        files[f"labels/{Path(image).stem}.txt"] = "".join(rows)
    return files


def build_coco_json(labels, size=SIZE):
    category_ids = {name: 3 * index for index, name in enumerate(get_class_names(labels))}
    images = []
    annotations = []
    for image_id, (image, boxes) in enumerate(labels.items()):
        images.append({"id": image_id, "file_name": image, "width": size[0], "height": size[1]})
        for name, left, top, right, bottom in boxes:
            bbox = [left, top, right - left, bottom - top]
            annotations.append(
                {"id": len(annotations), "image_id": image_id, "category_id": category_ids[name], "bbox": bbox}
            )
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    return {"images": images, "categories": categories, "annotations": annotations}


def export_coco(labels, size=SIZE):
    return {"annotations/instances.json": json.dumps(build_coco_json(labels, size))}


def export_labelme(labels, size=SIZE):
    files = {}
    for image, boxes in labels.items():
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": [[right, bottom], [left, top]]}
            for name, left, top, right, bottom in boxes
        ]
        content = {"imagePath": f"..\\images\\{image}", "imageWidth": size[0], "imageHeight": size[1], "shapes": shapes}
        files[f"json/{Path(image).stem}.json"] = json.dumps(content)
    return files


def build_voc_xml(image, boxes, size=SIZE):
    objects = "".join(
        f"<object><name>{escape(name)}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
        for name, left, top, right, bottom in boxes
    )
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{image}</filename>{size_element}\n{objects}</annotation>"


def export_voc(labels, size=SIZE):
    return {f"Annotations/{Path(image).stem}.xml": build_voc_xml(image, boxes, size) for image, boxes in labels.items()}


def export_cvat(labels, size=SIZE):
    lines = ["<annotations>"]
    for image, boxes in labels.items():
        lines.append(f'<image name="{image}" width="{size[0]}" height="{size[1]}">')
        for name, left, top, right, bottom in boxes:
            lines.append(f'<box label={quoteattr(name)} xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"/>')
        lines.append("</image>")
    lines.append("</annotations>")
    return {"annotations.xml": "\n".join(lines)}


def export_csv(labels, size=SIZE):
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"])
    empty_box = [""] * 5
    for image, boxes in labels.items():
        writer.writerows([image, *size, *box] for box in boxes or [empty_box])
    return {"boxes.csv": stream.getvalue()}


WRITERS = [export_yolo, export_coco, export_labelme, export_voc, export_cvat, export_csv]
