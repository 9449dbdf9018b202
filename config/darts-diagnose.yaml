# yaml-language-server: $schema=study.schema.json
# What causes the sim-to-real domain gap of the renders in darts.yaml? See docs/darts.md.
name: darts-diagnose
classes: [dart]
seeds: [0, 1, 2]

datasets:
  renders: {read: ../data/darts/renders}
  real: {read: ../data/darts/photos}
  # Repairs need few real images, and narrow confidence intervals need many test images.
  photos: {split: real, fractions: {train: 0.34, test: 0.66}}

detectors:
  rcnn: {type: faster_rcnn, backbone: resnet18, imgsz: 288, batch: 4, steps: 120}

# The factors `detail` and `boxes` also differ. Omitting them saves a quarter of the training runs.
diagnose: {synthetic: renders, real: photos.train, factors: [size, colour, background, layout]}

test: [photos.test]
