# yaml-language-server: $schema=study.schema.json
# What causes the demo's domain gap when its labels are correct? All images are simulated. See docs/label-collapse.md.
name: demo-diagnose
classes: [pile]
seeds: [0, 1, 2]

datasets:
  CAll: {simulate: piles, domain: render, n: 64, seed: 0}
  field19: {simulate: piles, domain: field, n: 19, seed: 2}
  field56: {simulate: piles, domain: field, n: 56, seed: 1}

detectors:
  yolo: {type: ultralytics, model: yolov8n.yaml, imgsz: 96, batch: 16, steps: 200, mosaic: 0}

diagnose: {synthetic: CAll, real: field19}

test: [field56]
