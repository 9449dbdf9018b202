from pathlib import Path

import pytest
from builders import run_study, simulate_results, write_coco, write_json, write_study
from hypothesis import settings
from stored_runs import planned, tiny_datasets, trained  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The directory of public datasets beside the checkout."""
    directory = (Path(__file__).resolve().parents[2] / "shared" / "data").resolve()
    if not directory.is_dir():
        pytest.skip("the public datasets (../shared/data) are absent")
    return directory


@pytest.fixture(scope="session")
def scored_study(tmp_path_factory):
    """A finished study of imported detections, with markup in its names: its directory and its test set's COCO."""
    directory = tmp_path_factory.mktemp("scored")
    categories = {0: "<b>&_$%", 4: "=SUM(A1)", 7: r"$\frac{"}
    coco = write_coco(directory / "test", 40, 0, categories, prefix="<i>&_$%")
    write_coco(directory / "few", 6, 1, categories)
    write_coco(directory / "many", 30, 2, categories)
    sites = "".join(f"<i>&_$%{index}.png,{'<u>yard' if index % 2 else 'hall'}\n" for index in range(40))
    (directory / "sites.csv").write_text(f"file,site\n{sites}")
    for regime, recall in (("base", 0.5), ("better", 0.97), ("twin", 0.5), ("lone", 0.9), ("boxed", 0.97)):
        for seed in range(4):
            write_json(directory / "preds" / regime / f"{seed}.json", simulate_results(coco, recall, seed))
    write_study(
        directory,
        classes=list(categories.values()),
        seeds=[0, 1, 2, 3],
        datasets={
            "held_out": {"read": "test", "metadata": "sites.csv"},
            "few": {"read": "few"},
            "many": {"read": "many"},
            "one": {"largest": "many"},
            "some": {"sample": "many", "n": 1, "seed": 1},
            "fixed": {"template": "some", "box": [0.5, 0.5, 0.3, 0.3]},
        },
        detectors={"net": {"type": "predictions", "files": "preds/{regime}/{seed}.json", "complete": True}},
        regimes={
            "base": {"train": "few"},
            "better": {"train": ["few", "many"]},
            "twin": {"train": "few"},
            "lone": {"seeds": [2]},
            "boxed": {"train": "fixed"},
        },
        test=["held_out"],
        baseline="base",
        supervision=[["one", "many"]],
        conditions={"dark": {"darkest": 10}, "site": {"by": "site"}},
    )
    run_study(directory)
    return directory, coco
