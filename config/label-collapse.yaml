# yaml-language-server: $schema=study.schema.json
# The protocol of "When Visual Diversity Is Not Supervision Diversity". Its data is private: docs/label-collapse.md
# describes the directory layout.
name: label-collapse
classes: [pile]
seeds: [0, 1, 2]

datasets:
  corpus: {read: ../data/piles/synthetic, metadata: ../data/piles/cells.csv, class_map: {"*": pile}}
  subset: {sample: corpus, per_stratum: 10, strata: [scene, material]}
  quality_control: {sample: subset, per_stratum: 2, strata: [scene, material]}
  CAll: {relabel: subset, annotations: ../data/piles/corrected, class_map: {"*": pile}}
  C1: {largest: CAll}
  P1: {permute: C1, offset: 137}
  F0: {template: CAll, box: [0.5, 0.5, 0.315, 0.525]}
  REAL19: {read: ../data/piles/real19, class_map: {"*": pile}}
  test56: {read: ../data/piles/test56, class_map: {"*": pile}}
  test90-52: {read: ../data/piles/test90-52, class_map: {"*": pile}}

detectors:
  yolo:
    type: ultralytics
    model: yolov8n.pt
    imgsz: 640
    batch: 16
    epochs: 100
    optimizer: auto
    least_warmup_batches: 100   # As in Ultralytics up to 8.4.76. The paper names no version.
    scale: 0.5
    fliplr: 0.5
    translate: 0.1
    mosaic: 0
    mixup: 0
    flipud: 0
    checkpoint: last
    iou: 0.7
  rcnn:
    type: faster_rcnn
    backbone: resnet50
    weights: coco
    imgsz: 640
    batch: 4
    epochs: 30
    optimizer: SGD
    lr0: 0.005
    momentum: 0.9
    weight_decay: 0.0005
    milestones: [20, 27]
    # The paper names no warm-up, augmentation or mixed precision for this detector.
    warmup_epochs: 0
    fliplr: 0
    precision: fp32
    checkpoint: last
    iou: 0.5
  # For the paper's section 3.2, uncomment the detector `archived` and the regime `historical`.
  # archived: {type: ultralytics, checkpoints: "../data/piles/historical/seed{seed}.pt"}

regimes:
  F0: {train: F0, detectors: [yolo, rcnn]}
  P1: {train: P1, detectors: [yolo]}
  C1: {train: C1, detectors: [yolo]}
  CAll: {train: CAll, detectors: [yolo, rcnn]}
  REAL19: {train: REAL19, detectors: [yolo]}
  # historical: {train: corpus, detectors: [archived]}

test: [test56, test90-52]
contrasts: [[CAll, F0]]
supervision: [[F0, CAll]]
