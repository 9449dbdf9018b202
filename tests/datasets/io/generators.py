"""Builds small datasets as synthetic data generators and video annotation tools write them.

A `generate_*` function takes the boxes of each frame, and returns the content of each file by path.
"""

import csv
import io
import json

import numpy as np
import polars as pl
from datasets.io.exports import SIZE, get_class_names
from PIL import Image

WIDTH, HEIGHT = SIZE
REPLICATOR_DTYPE = [
    ("semanticId", "<u4"),
    *((name, "<i4") for name in ("x_min", "y_min", "x_max", "y_max")),
    ("occlusionRatio", "<f4"),
]
SOLO_TYPE_PREFIX = "type.unity.com/unity.solo."


def _get_frame_classes(frames):
    return get_class_names(dict(enumerate(frames)))


def _list_images(pattern, frames):
    """Returns an image for each of `frames`, at `pattern` with the frame's index."""
    return {pattern.format(index): None for index in range(len(frames))}


def encode_npy(rows, dtype=REPLICATOR_DTYPE):
    stream = io.BytesIO()
    np.save(stream, np.array(rows, dtype))
    return stream.getvalue()


def encode_png(values):
    stream = io.BytesIO()
    Image.fromarray(values).save(stream, "PNG")
    return stream.getvalue()


def generate_replicator(frames, camera="", nested=False, prefix="", occlusion=0.0):
    def get_path(annotator, suffix):
        directory = f"{annotator}/" if nested else ""
        return f"{camera}{directory}{prefix}{annotator}_{suffix}"

    files = {"metadata.txt": '{"name": "BasicWriter"}'}
    for index, boxes in enumerate(frames):
        names = sorted({box[0] for box in boxes}, reverse=True)  # Ids are valid for one frame only.
        labels = {class_id: {"class": name} for class_id, name in enumerate(names)}
        for box_type, margin in (("tight", 0), ("loose", 2)):
            rows = [
                (names.index(name), left - margin, top, right - 1, bottom - 1, occlusion)
                for name, left, top, right, bottom in boxes
            ]
            annotator = f"bounding_box_2d_{box_type}"
            files[get_path(annotator, f"{index:04}.npy")] = encode_npy(rows)
            files[get_path(annotator, f"labels_{index:04}.json")] = json.dumps(labels)
            prim_paths = [f"/World/{box[0]}" for box in boxes]
            files[get_path(annotator, f"prim_paths_{index:04}.json")] = json.dumps(prim_paths)
        for annotator in ("rgb", "normals", "distance_to_camera"):
            files[get_path(annotator, f"{index:04}.png")] = None
    return files


def generate_kitti_writer(frames, camera="Camera", directories=("rgb", "object_detection")):
    image_directory, label_directory = directories
    files = {}
    for index, boxes in enumerate(frames):
        stream = io.StringIO()
        csv.writer(stream, delimiter=" ").writerows(
            [{"class": name}, "0.00", 0, "0.00", left, top, right - 1, bottom - 1, *["0.00"] * 7]
            for name, left, top, right, bottom in boxes
        )
        files[f"{camera}/{label_directory}/{index}.txt"] = stream.getvalue()
        for directory in (image_directory, "depth", "semantic_rgb", "instance"):
            files[f"{camera}/{directory}/{index}.png"] = None
    return files


def generate_kitti(frames):
    files = {}
    for index, boxes in enumerate(frames):
        files[f"training/label_2/{index:06}.txt"] = "".join(
            f"{name} 0.00 0 -1.5 {left} {top} {right} {bottom} 1.4 1.6 3.9 2.1 1.7 21.5 -1.1\n"
            for name, left, top, right, bottom in boxes
        )
        files[f"training/image_2/{index:06}.png"] = None
        files[f"training/calib/{index:06}.txt"] = "P0: 1 0 4 0 0 1 3 0 0 0 1 0\n"
    return files


def create_solo_capture(step, camera, boxes):
    """Returns a capture with `boxes`. If they are None, the camera has no 2D bounding box labeler."""
    annotation_3d = {
        "@type": f"{SOLO_TYPE_PREFIX}BoundingBox3DAnnotation",
        "values": [{"labelName": "cat", "size": [1, 1, 1]}],
    }
    annotation_2d = {"@type": f"{SOLO_TYPE_PREFIX}BoundingBox2DAnnotation"}
    if boxes:
        annotation_2d["values"] = [
            {"instanceId": index, "labelName": name, "origin": [left, top], "dimension": [right - left, bottom - top]}
            for index, (name, left, top, right, bottom) in enumerate(boxes)
        ]
    annotations = [annotation_3d] if boxes is None else [annotation_3d, annotation_2d]
    return {"id": camera, "filename": f"step{step}.{camera}.png", "dimension": list(SIZE), "annotations": annotations}


def generate_solo(frames, steps=2, metrics=()):
    files = {"metadata.json": '{"totalFrames": 1}'}
    for index, boxes in enumerate(frames):
        sequence, step = divmod(index, steps)
        captures = [create_solo_capture(step, "camera", boxes)]
        frame_data = {"sequence": sequence, "step": step, "captures": captures, "metrics": metrics}
        prefix = f"sequence.{sequence}/step{step}"
        files[f"{prefix}.frame_data.json"] = json.dumps(frame_data)
        files[f"{prefix}.camera.png"] = None
        files[f"{prefix}.camera.PixelPosition.png"] = None
    return files


def generate_unity_legacy(frames):
    files = {}
    for index, boxes in enumerate(frames):
        values = [
            {"label_name": name, "x": left, "y": top, "width": right - left, "height": bottom - top}
            for name, left, top, right, bottom in boxes
        ]
        image = f"RGBa1/rgb_{index}.png"
        mask = f"SemanticSegmentationb2/segmentation_{index}.png"
        capture = {
            "id": str(index),
            "sequence_id": f"s{index // 2}",
            "step": index % 2,
            "sensor": {"sensor_id": "main"},
            "filename": image,
            "annotations": [{"values": values}, {"filename": mask}],
        }
        files |= {f"Datasetc3/captures_{index:03}.json": json.dumps({"captures": [capture]}), image: None, mask: None}
    return files


def generate_bop(frames, scene="train_pbr/000000", sensor="", visibility=1.0):
    names = _get_frame_classes(frames)
    poses = {}
    infos = {}
    files = {}
    for index, boxes in enumerate(frames):
        poses[index] = [{"obj_id": names.index(box[0]) + 1} for box in boxes]
        infos[index] = [
            {
                "bbox_obj": [left, top, right - left - 1, bottom - top - 1],
                "bbox_visib": [left, top, 3, 3],
                "visib_fract": visibility,
            }
            for _, left, top, right, bottom in boxes
        ]
        files[f"{scene}/rgb{sensor}/{index:06}.jpg"] = None
        files[f"{scene}/mask_visib{sensor}/{index:06}_000000.png"] = None
    files[f"{scene}/scene_gt{sensor}.json"] = json.dumps(poses)
    files[f"{scene}/scene_gt_info{sensor}.json"] = json.dumps(infos)
    return files


def generate_kubric(frames, directory="0/"):
    instances = []
    files = {}
    for index, boxes in enumerate(frames):
        for name, left, top, right, bottom in boxes:
            box = [top / HEIGHT, left / WIDTH, bottom / HEIGHT, right / WIDTH]
            instances.append({"shape": name, "asset_id": f"{name}_01", "bbox_frames": [index], "bboxes": [box]})
        files[f"{directory}rgba_{index:05}.png"] = None
        files[f"{directory}object_coordinates_{index:05}.png"] = None
    content = {"metadata": {"num_frames": len(frames), "background": "studio"}, "instances": instances}
    return files | {f"{directory}metadata.json": json.dumps(content)}


def generate_ndds(frames, camera=""):
    files = {}
    for index, boxes in enumerate(frames):
        objects = [
            {"class": name, "bounding_box": {"top_left": [top, left], "bottom_right": [bottom, right]}}
            for name, left, top, right, bottom in boxes
        ]
        files[f"{index:06}{camera}.json"] = json.dumps({"camera_data": {}, "objects": objects})
        for render_pass in ("", ".cs", ".depth.mm.16"):
            files[f"{index:06}{camera}{render_pass}.png"] = None
    return files


def generate_datadreamer(frames):
    names = _get_frame_classes(frames)
    entries = {}
    for index, boxes in enumerate(frames):
        entries[f"image_{index}_{index:032x}.jpg"] = {
            "labels": [names.index(box[0]) for box in boxes],
            "boxes": [box[1:] for box in boxes],
        }
    return dict.fromkeys(entries) | {
        "bboxes_visualization/bbox_0000000.jpg": None,
        "prompts.json": json.dumps([[[], f"prompt {index}"] for index in range(len(frames))]),
        "annotations.json": json.dumps(entries | {"class_names": names}),
    }


def encode_mask(boxes, values, shape=(HEIGHT, WIDTH), dtype=np.uint8):
    mask = np.zeros(shape, dtype)
    for value, (_, left, top, right, bottom) in zip(values, boxes, strict=False):
        mask[top:bottom, left:right] = value
    return encode_png(mask)


def generate_cocosynth(frames):
    colors = [(255, 0, 0), (0, 0, 255), (0, 255, 0)]
    definitions = {}
    files = {}
    for index, boxes in enumerate(frames):
        categories = {str(color): {"category": box[0]} for color, box in zip(colors, boxes, strict=False)}
        definitions[f"images/{index}.jpg"] = {"mask": f"masks/{index}.png", "color_categories": categories}
        files[f"images/{index}.jpg"] = None
        files[f"masks/{index}.png"] = encode_mask(boxes, colors, (HEIGHT, WIDTH, 3))
    return files | {"mask_definitions.json": json.dumps({"masks": definitions})}


def create_hf_objects(boxes):
    return {
        "bbox": [[left, top, right - left, bottom - top] for _, left, top, right, bottom in boxes],
        "category": [box[0] for box in boxes],
    }


def generate_hf_directory(frames, create_objects=create_hf_objects):
    rows = [
        {"file_name": f"{index}.jpg", "objects": create_objects(boxes), "light": "dim"}
        for index, boxes in enumerate(frames)
    ]
    return _list_images("train/{}.jpg", frames) | {"train/metadata.jsonl": "\n".join(map(json.dumps, rows))}


def generate_hf_csv(frames):
    rows = [
        {"file_name": f"{index}.jpg", "objects": str(create_hf_objects(boxes))} for index, boxes in enumerate(frames)
    ]
    return _list_images("train/{}.jpg", frames) | {"train/metadata.csv": pl.DataFrame(rows).write_csv()}


def generate_hf_parquet(frames, name="{}.png"):
    class_names = _get_frame_classes(frames)
    rows = []
    for index, boxes in enumerate(frames):
        pixels = np.eye(HEIGHT, WIDTH, index, np.uint8) * 255
        image = {"bytes": encode_png(pixels), "path": name and name.format(index)}
        objects = create_hf_objects([(class_names.index(label), *corners) for label, *corners in boxes])
        rows.append({"image": image, "objects": objects})
    features = {"objects": {"category": {"feature": {"names": class_names, "_type": "ClassLabel"}, "_type": "List"}}}
    stream = io.BytesIO()
    pl.DataFrame(rows).write_parquet(stream, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    return {"data/train-00000-of-00001.parquet": stream.getvalue()}


def create_studio_values(boxes):
    """Returns `boxes` as Label Studio rectangles, in percent of the image size."""
    return [
        {
            "x": left / 0.8,
            "y": top / 0.6,
            "width": (right - left) / 0.8,
            "height": (bottom - top) / 0.6,
            "rectanglelabels": [name],
        }
        for name, left, top, right, bottom in boxes
    ]


def create_studio_task(url, *annotations):
    task = {"data": {"image": url}, "annotations": []}
    for values in annotations:
        task["annotations"].append({"result": [{"value": value} for value in values]})
    return task


def generate_label_studio(frames):
    tasks = [
        create_studio_task(f"/data/upload/1/0a1b2c3d-my_{index}.jpg", create_studio_values(boxes))
        for index, boxes in enumerate(frames)
    ]
    return _list_images("photos/my {}.jpg", frames) | {"project.json": json.dumps(tasks)}


def _iter_studio_entries(frames):
    for index, boxes in enumerate(frames):
        entry = {"annotation_id": index, "annotator": 1, "image": f"/data/local-files/?d=pics/my%20{index}.jpg"}
        if boxes:
            entry["label"] = create_studio_values(boxes)
        yield entry


def generate_label_studio_min(frames):
    return _list_images("pics/my {}.jpg", frames) | {"min.json": json.dumps(list(_iter_studio_entries(frames)))}


def generate_label_studio_csv(frames):
    rows = [
        entry | {"label": json.dumps(entry["label"]) if "label" in entry else ""}
        for entry in _iter_studio_entries(frames)
    ]
    return _list_images("pics/my {}.jpg", frames) | {"project.csv": pl.DataFrame(rows).write_csv()}


def generate_cvat_video(frames, first=0, step=1):
    """Gives each box a track of its own, which is marked as outside in the next frame."""
    lines = []
    files = {}
    for index, boxes in enumerate(frames):
        frame = first + index * step
        files[f"images/frame_{frame:06}.PNG"] = None
        for box_index, (name, left, top, right, bottom) in enumerate(boxes):
            corners = f'xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"'
            lines.append(f'<track id="{index}{box_index}" label="{name}">')
            lines.append(f'<box frame="{frame}" outside="0" {corners}/>')
            if index < len(frames) - 1:
                lines.append(f'<box frame="{frame + step}" outside="1" {corners}/>')
            lines.append("</track>")
    job = f"<size>{len(frames)}</size><start_frame>{first}</start_frame><frame_filter>step={step}</frame_filter>"
    xml = "\n".join([f"<annotations><meta><job>{job}</job></meta>", *lines, "</annotations>"])
    return files | {"annotations.xml": xml}


GENERATORS = [
    generate_replicator,
    generate_kitti_writer,
    generate_kitti,
    generate_solo,
    generate_unity_legacy,
    generate_bop,
    generate_kubric,
    generate_ndds,
    generate_datadreamer,
    generate_cocosynth,
    generate_hf_directory,
    generate_hf_csv,
    generate_hf_parquet,
    generate_label_studio,
    generate_label_studio_min,
    generate_label_studio_csv,
    generate_cvat_video,
]
