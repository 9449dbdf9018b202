site_name: synthtrial
strict: true
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Run a study: running.md
      - Run on a Slurm cluster: cluster.md
      - Use it from Snakemake: snakemake.md
      - Audit a dataset: audit.md
      - Work with few real images: few-photos.md
      - Diagnose the domain gap: diagnose.md
      - Derive images: derived-images.md
      - Use your own training program: own-program.md
      - Import predictions: predictions.md
      - Export for edge devices: edge.md
      - Use the results in Python: python.md
  - Concepts:
      - leakage.md
      - statistics.md
      - evidence.md
  - Reference:
      - study-file.md
      - keys.md
      - commands.md
      - formats.md
      - reading.md
      - images.md
      - detectors.md
      - results.md
      - speed.md
      - hardware.md
      - glossary.md
  - Example studies:
      - darts.md
      - construction-waste.md
      - label-collapse.md
      - added-images.md
  - Contributing:
      - development.md
      - extending.md
