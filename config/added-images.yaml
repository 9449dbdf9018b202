# yaml-language-server: $schema=study.schema.json
# The protocol of "Synthetic and Derived Training Images for Campus Waste Detection". Its data is private:
# docs/added-images.md describes the directory layout.
name: added-images
classes: [glass, metal, paper, plastic]
seeds: [2026, 1, 2, 3]

datasets:
  batches:
    read: [../data/campus/batch1, ../data/campus/batch2, ../data/campus/batch3]
    class_map: {food: null}
    drop_emptied: true              # The paper keeps 148 of the 157 images.
    metadata: ../data/campus/locations.csv
  # The paper has one split, and proposes repeated splits as future work. Remove `repeats` for a single split.
  real: {split: batches, fractions: {train: 0.6, val: 0.2, test: 0.2}, repeats: 5, seed: 2026}

  # The paper's own files. config/tabletop.yaml derives `replaced` and `transformed` from `isolated` instead.
  isolated: {read: ../data/campus/isolated}
  replaced: {read: ../data/campus/replaced}
  transformed: {read: ../data/campus/transformed}
  with_hands: {add_hands: replaced, cutouts_from: real.train, seed: 2026}
  pool: {merge: [isolated, replaced, transformed]}

  added25: {sample: pool, ratio: 0.25, of: real.train, seed: 2026}
  added50: {sample: pool, ratio: 0.5, of: real.train, seed: 2026}
  added100: {sample: pool, ratio: 1, of: real.train, seed: 2026}
  added200: {sample: pool, ratio: 2, of: real.train, seed: 2026}
  half: {sample: real.train, fraction: 0.5, seed: 2026}
  quarter: {sample: real.train, fraction: 0.25, seed: 2026}

detectors:
  yolo:
    type: ultralytics
    model: yolov8n.pt
    imgsz: 640
    batch: 16
    epochs: 100
    optimizer: AdamW
    least_warmup_batches: 100       # As in the paper's Ultralytics 8.4.76.
    checkpoint: best
    iou: 0.7
    multi_label: true

regimes:
  real_only: {train: real.train}
  mix25: {train: [real.train, added25]}
  mix50: {train: [real.train, added50], seeds: [2026]}
  mix100: {train: [real.train, added100], seeds: [2026]}
  mix200: {train: [real.train, added200], seeds: [2026]}
  half_real: {train: [half, added100], seeds: [2026]}
  quarter_real: {train: [quarter, added100], seeds: [2026]}
  replaced: {train: [real.train, replaced]}
  with_hands: {train: [real.train, with_hands]}
  isolated: {train: [real.train, isolated]}
  combined: {train: [real.train, isolated, replaced]}
  full_pool: {train: [real.train, pool]}

  staged_pool:
    stages: [{train: pool}, &finetune {train: real.train, epochs: 40, lr_scale: 0.1}]
    seeds: [2026]
  staged_replaced: {stages: [{train: replaced}, *finetune], seeds: [2026]}
  staged_isolated: {stages: [{train: isolated}, *finetune], seeds: [2026]}
  staged_frozen:
    stages: [{train: pool}, {train: real.train, epochs: 40, lr_scale: 0.1, freeze: backbone}]
    seeds: [2026]

validation: real.val
test: [real.test]
baseline: real_only
contrasts:
  - [isolated, replaced]
  - [combined, isolated]
  - [with_hands, replaced]
  - [staged_pool, mix100]
  - [staged_replaced, replaced]
  - [staged_isolated, isolated]
  - [staged_frozen, staged_pool]

conditions:
  dark: {darkest: 16, of: [real.val, real.test]}
  reflective: {most_reflective: 16, of: [real.val, real.test]}
  location: {by: location, of: [real.val, real.test]}

# `everything` is the paper's INT8 recipe, whose model detects nothing. Remove `recipe` for a working INT8 export.
edge: {regimes: [real_only, mix25], calibration: validation, recipe: everything}
