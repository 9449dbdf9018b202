# yaml-language-server: $schema=study.schema.json
# Do renders of a dartboard improve dart detection in real images? See docs/darts.md.
name: darts
classes: [dart]
seeds: [0, 1, 2]

datasets:
  renders: {read: ../data/darts/renders}
  real: {read: ../data/darts/photos}
  photos: {split: real, folds: 3}   # Cross-validation, because 33 images are too few for a fixed test set.

# Sized for a CPU. Real darts are about 16 x 23 px, so the images keep their full resolution.
detectors:
  rcnn: {type: faster_rcnn, backbone: resnet18, imgsz: 288, batch: 4, steps: 200}

regimes:
  photos: {train: photos.train}
  renders: {train: renders}
  half: {mix: {photos.train: 0.5, renders: 0.5}}
  pooled: {train: [photos.train, renders]}   # A deliberate mistake: real images are only 5% of the training samples.

worth: {synthetic: renders, real: photos.train}

test: [photos.test]
baseline: photos
