# yaml-language-server: $schema=study.schema.json
# The demo: a small version of the label-collapse study. All images are simulated. See docs/label-collapse.md.
name: demo
classes: [pile]
seeds: [0, 1, 2]

datasets:
  CAll: {simulate: piles, domain: render, n: 64, seed: 0}
  C1: {largest: CAll}
  P1: {permute: C1, offset: 137}
  F0: {template: CAll, box: [0.5, 0.5, 0.315, 0.525]}
  field19: {simulate: piles, domain: field, n: 19, seed: 2}
  field56: {simulate: piles, domain: field, n: 56, seed: 1}

detectors:
  yolo: {type: ultralytics, model: yolov8n.yaml, imgsz: 96, batch: 16, steps: 200, mosaic: 0}

regimes:
  F0: {train: F0}
  P1: {train: P1}
  C1: {train: C1}
  CAll: {train: CAll}
  field19: {train: field19}

test: [field56]
contrasts: [[CAll, F0], [C1, P1], [CAll, C1], [CAll, field19]]
supervision: [[F0, CAll]]
