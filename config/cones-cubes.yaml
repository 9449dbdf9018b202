# yaml-language-server: $schema=study.schema.json
# The label-collapse regimes on public real images, sized for a CPU. See docs/label-collapse.md.
name: cones-cubes
classes: [object]
seeds: [0, 1, 2]

datasets:
  # The dataset's own split leaks frames of each video between training and evaluation, so it is split again by video.
  frames: {read: ../data/cones-cubes, class_map: {"*": object}, group: "^(.*)_mp4"}
  videos: {split: frames, fractions: {train: 0.6, test: 0.4}, seed: 0}
  CAll: {sample: videos.train, n: 96}
  C1: {largest: CAll}
  P1: {permute: C1, offset: 137}
  F0: {template: CAll, box: [0.5, 0.5, 0.315, 0.525]}

detectors:
  yolo: {type: ultralytics, model: yolov8n.yaml, imgsz: 128, batch: 16, steps: 200, mosaic: 0}
  rcnn: {type: faster_rcnn, backbone: resnet18, imgsz: 128, batch: 4, steps: 120}

regimes:
  F0: {train: F0}
  P1: {train: P1}
  C1: {train: C1}
  CAll: {train: CAll}

test: [videos.test]
contrasts: [[CAll, F0], [C1, P1], [CAll, C1]]
supervision: [[F0, CAll]]
