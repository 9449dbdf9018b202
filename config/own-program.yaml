# yaml-language-server: $schema=study.schema.json
# A study whose detector is an external training program, on simulated scenes. See docs/own-program.md.
name: own-program
classes: [pile]
seeds: [0, 1, 2]

datasets:
  renders: {simulate: piles, domain: render, n: 200, seed: 0}
  field: {simulate: piles, domain: field, n: 19, seed: 2}
  held_out: {simulate: piles, domain: field, n: 56, seed: 1}

detectors:
  centres:
    type: command
    # `python` must have PyTorch and Pillow. To use another environment, give the path of its interpreter.
    run: python own-program/train.py {train} {images} {out} --seed {seed}

regimes:
  field_only: {train: field}
  mixed: {train: [field, renders]}

test: [held_out]
baseline: field_only
