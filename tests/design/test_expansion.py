"""Tests the expansion of a study into its design."""

from builders import TINY_YOLO, write_tiny_study

from synthtrial.design.model import RunName
from synthtrial.study.references import DatasetReference
from synthtrial.workflow.study_loading import open_study


def load_design(directory):
    regimes = {"one": {"train": "first"}, "two": {"train": "second", "seeds": [2, 0], "detectors": "net"}, "old": {}}
    detectors = {"net": TINY_YOLO, "box": {"type": "constant", "box": [0.5, 0.5, 0.2, 0.2]}}
    return open_study(write_tiny_study(directory, seeds=[0, 1, 2], regimes=regimes, detectors=detectors)).design


def test_contrasts_weight_the_runs_that_share_a_detector_and_a_seed(tmp_path):
    design = load_design(tmp_path)
    assert len(design.runs) == 3 + 2 + 3 + 3
    assert {(contrast.detector, contrast.regime): contrast.replicates for contrast in design.contrasts} == {
        ("net", "two"): [{RunName("net", "two", seed): 1, RunName("net", "one", seed): -1} for seed in (0, 2)],
        ("box", "old"): [{RunName("box", "old", seed): 1, RunName("box", "one", seed): -1} for seed in (0, 1, 2)],
    }


def test_a_run_is_evaluated_on_the_test_set_and_on_the_training_labels(tmp_path):
    assert load_design(tmp_path).runs[RunName("net", "two", 0)].eval_sets == {"held": ["held"], "own": ["second"]}


def test_the_design_is_deterministic(tmp_path):
    assert load_design(tmp_path) == load_design(tmp_path)


def test_excluding_a_run_removes_the_replicate_of_that_seed(tmp_path):
    design = load_design(tmp_path).exclude_runs([RunName("net", "one", 0)])
    pairs = list(design.contrasts[0].filter_replicates(design.runs).iter_pairs())
    assert pairs == [(RunName("net", "two", 2), RunName("net", "one", 2))]


def test_the_design_holds_typed_references_that_are_resolved_per_fold(tmp_path):
    datasets = {
        "first": {"read": "first"},
        "second": {"read": "second"},
        "splits": {"split": "first", "folds": 2},
        "subset": {"sample": "splits.train", "n": 2},
    }
    regimes = {"one": {"mix": {"subset": 0.5, "second": 0.5}}}
    design = open_study(write_tiny_study(tmp_path, datasets=datasets, regimes=regimes, test="splits.test")).design
    run = design.runs[RunName("net", "one", 0, 2)]
    (stage,) = run.stages
    assert stage.mix == {"subset@2": 0.5, "second": 0.5}
    assert run.eval_sets["splits.test"] == ["splits@2.test"]
    assert design.datasets["subset@2"].sample == "splits@2.train"
    references = [*stage.train, *stage.mix, *run.eval_sets["splits.test"], *design.tests, *design.training_sets]
    assert set(map(type, [*references, design.datasets["subset@2"].sample])) == {DatasetReference}


def test_transparency_is_harmless_only_in_datasets_whose_objects_are_only_cut_out(tmp_path):
    datasets = {name: {"read": name} for name in ("first", "second", "held", "cutouts", "originals")}
    datasets["subset"] = {"sample": "cutouts", "n": 2}
    datasets["augmented"] = {"transform": "originals", "effects": ["noise"]}
    for name in ("subset", "augmented", "first"):
        datasets[f"pasted_{name}"] = {"replace_background": name, "backgrounds": "second"}
    purposes = open_study(write_tiny_study(tmp_path, datasets=datasets)).design.purposes
    cut_out_names = {name for name, purpose in purposes.items() if not purpose.shows_pixels}
    assert cut_out_names == {"cutouts", "subset", "augmented"}
