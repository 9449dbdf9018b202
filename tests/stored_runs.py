"""Fixtures that plan and train runs in this process, as the workflow would."""

import pytest
from builders import read_dataset, write_study, write_yolo

from synthtrial.core.results import Results
from synthtrial.datasets.store import DatasetStore
from synthtrial.run_store.planning import plan_runs
from synthtrial.run_store.stages import StoredStage
from synthtrial.training.job import StageJob
from synthtrial.workflow.study_loading import open_study


def run_all_stages(plan, results, has_gpu=False):
    for stage in plan.stages.values():
        StageJob(stage, results, DatasetStore(results.datasets)).run(has_gpu, threads=1)


@pytest.fixture(scope="session")
def tiny_datasets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("datasets")
    sizes = {"first": 6, "second": 10, "val": 3, "held": 3}
    return {
        name: read_dataset(write_yolo(directory / name, image_count, seed), "ab")
        for seed, (name, image_count) in enumerate(sizes.items())
    }


@pytest.fixture
def planned(tmp_path, tiny_datasets):
    """Returns a function that plans a study on `tiny_datasets`, and returns its results and its plan."""

    def plan_study(detector, regimes=None, datasets=None, results_name="results", **keys):
        results = Results(tmp_path / results_name)
        all_datasets = tiny_datasets | (datasets or {})
        for name, dataset in all_datasets.items():
            dataset.save(results.datasets / name)
        declared = {name: {"read": name} for name in all_datasets}
        regimes = regimes or {"one": {"train": "first"}}
        study_path = write_study(
            tmp_path, datasets=declared, detectors={"net": detector}, regimes=regimes, test="held", **keys
        )
        return results, plan_runs(open_study(study_path).design, DatasetStore(results.datasets), results, {})

    return plan_study


@pytest.fixture
def trained(planned):
    """Returns a function that plans and trains a study, and returns the stored last stage of each run."""

    def train_study(*arguments, **keys):
        results, plan = planned(*arguments, **keys)
        run_all_stages(plan, results)
        return [StoredStage(results, run.stages[-1]) for run in plan.runs]

    return train_study
