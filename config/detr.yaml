# yaml-language-server: $schema=study.schema.json
# A pretrained DETR, fine-tuned on construction waste. It needs the package extra `transformers`. See docs/detectors.md.
name: detr
classes: [brick, concrete, rubber, wood]
seeds: [0]

datasets:
  both:
    read: [../data/construction-waste/Amanual, ../data/construction-waste/Acp, ../data/construction-waste/Bcp]
  held_out:
    read: [../data/construction-waste/Atest, ../data/construction-waste/Btest]

# Sized for a CPU.
detectors:
  detr: {type: transformers, model: facebook/detr-resnet-50, imgsz: 256, batch: 4, steps: 300, freeze: backbone}

regimes:
  start: {stages: [{train: both, steps: 1, lr_scale: 0.000001}]}   # In effect, the model before fine-tuning.
  tuned: {train: both}

test: [held_out]
baseline: start
