# A synthtrial study. Paths are relative to this file.
#   synthtrial run study.yaml -n      shows the plan (dry run)
#   synthtrial run study.yaml         runs the study, and writes results/my-study/report.html
name: my-study
classes: [cone, cube]   # Any other class in the data is an error, unless a class_map renames or drops it.
seeds: [0, 1, 2]        # A verdict needs at least two seeds. More seeds narrow the confidence intervals.

datasets:
  # The directories as your tools wrote them. To keep related images in one split, add `group`, such as
  # group: '^(site\d+)' for file names that begin with a site.
  real: {read: data/real}
  synthetic: {read: data/synthetic}
  # With fewer than 150 real images, replace `fractions` with `folds: 3` for cross-validation.
  photos: {split: real, fractions: {train: 0.7, test: 0.3}}

detectors:
  # With `steps` instead of `epochs`, every regime gets the same number of optimizer steps, whatever its size.
  yolo: {type: ultralytics, model: yolov8n.pt, imgsz: 640, batch: 16, steps: 1000}

regimes:
  real_only: {train: photos.train}
  mixed: {mix: {photos.train: 0.5, synthetic: 0.5}}   # Sampling weights, so that real images are not under-sampled.

# Uncomment to estimate the real-image equivalent of the synthetic data. It adds 6 training runs per seed.
# worth: {synthetic: synthetic, real: photos.train}

# Uncomment to find the causes of the sim-to-real domain gap, and repair them. It adds about 12 training runs per seed.
# diagnose: {synthetic: synthetic, real: photos.train}

test: [photos.test]     # Real images that no regime trains on.
baseline: real_only     # Every other regime is compared with this one.
