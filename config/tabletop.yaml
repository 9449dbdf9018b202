# yaml-language-server: $schema=study.schema.json
# The added-images regimes on public real images, sized for a CPU. See docs/added-images.md.
name: tabletop
classes: [glass, metal, plastic]
seeds: [2026, 1, 2]

datasets:
  photos:
    read: ../data/waste-tabletop
    class_map: {Plastics: plastic, can: metal, Cable: null, E-waste: null, Medical Waste: null}
    exclude: tabletop-unlabelled.txt
  real: {split: photos, fractions: {train: 0.6, val: 0.2, test: 0.2}, seed: 2026}
  hands: {read: ../data/hands, format: images}

  objects: {read: ../data/waste-isolated, class_map: {paper: null}}
  isolated: {sample: objects, n: 48, seed: 2026}
  replaced: {replace_background: isolated, backgrounds: real.train, seed: 2026}
  transformed: {transform: isolated, effects: [lighting, handheld], seed: 2026}
  # The tabletop images show no hands, so the cutouts come from another dataset.
  with_hands: {add_hands: replaced, cutouts_from: hands, seed: 2026}
  pool: {merge: [isolated, replaced, transformed]}

  added25: {sample: pool, ratio: 0.25, of: real.train, seed: 2026}
  added50: {sample: pool, ratio: 0.5, of: real.train, seed: 2026}
  added100: {sample: pool, ratio: 1, of: real.train, seed: 2026}
  added200: {sample: pool, ratio: 2, of: real.train, seed: 2026}
  half: {sample: real.train, fraction: 0.5, seed: 2026}
  quarter: {sample: real.train, fraction: 0.25, seed: 2026}

# The backbone is pretrained, because YOLO from scratch barely learns from so few images in so few steps.
detectors:
  rcnn: {type: faster_rcnn, backbone: resnet18, imgsz: 128, batch: 4, epochs: 5, checkpoint: best}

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
  combined: {train: [real.train, isolated, replaced], seeds: [2026]}
  full_pool: {train: [real.train, pool], seeds: [2026]}

  staged_pool:
    stages: [{train: pool}, &finetune {train: real.train, epochs: 2, lr_scale: 0.1}]
    seeds: [2026]
  staged_replaced: {stages: [{train: replaced}, *finetune], seeds: [2026]}
  staged_isolated: {stages: [{train: isolated}, *finetune], seeds: [2026]}
  staged_frozen:
    stages: [{train: pool}, {train: real.train, epochs: 2, lr_scale: 0.1, freeze: backbone}]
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
  part: {by: split, of: [real.val, real.test]}
