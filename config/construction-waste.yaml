# yaml-language-server: $schema=study.schema.json
# Do copy-paste composites improve the detection of construction waste? See docs/construction-waste.md.
name: construction-waste
classes: [brick, concrete, rubber, wood]
seeds: [0, 1, 2]

datasets:
  real:
    read: ../data/construction-waste/Amanual
  composites:
    read: [../data/construction-waste/Acp, ../data/construction-waste/Bcp]
  held_out:
    read: [../data/construction-waste/Atest, ../data/construction-waste/Btest]

# Sized for a CPU. On a GPU, remove `model`, `backbone` and `imgsz` to get the COCO-pretrained defaults at 640 px.
detectors:
  yolo: {type: ultralytics, model: yolov8n.yaml, imgsz: 160, batch: 16, steps: 200, mosaic: 0}
  rcnn: {type: faster_rcnn, backbone: resnet18, imgsz: 160, batch: 4, steps: 150}

regimes:
  real_only: {train: real}
  composites_only: {train: composites}
  both: {train: [real, composites]}

worth: {synthetic: composites, real: real, detectors: rcnn}

test: [held_out]
baseline: real_only

edge: {regimes: [both]}
