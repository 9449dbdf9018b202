"""Measures the time and memory of the leakage audit on simulated scenes, for two training set sizes.

The second training set is ten times as large as the first.

    python benchmarks/leaks_scale.py [--train 500] [--test 100] [--size 256] [--threads N]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

from synthtrial.audit.leakage import find_leaks
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.operations import simulate
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.leakage import Leakage
from synthtrial.study.simulation import Simulate


def simulate_dataset(image_count: int, seed: int, image_size: int, directory: Path, threads: int) -> Dataset:
    """Writes `image_count` field scenes below `directory`, and returns their dataset."""
    spec = Simulate(simulate="piles", domain="field", n=image_count, seed=seed, size=image_size)
    return simulate.build_dataset(spec, Context(f"seed{seed}", None, DatasetStore(directory), threads))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"train": 500, "test": 100, "size": 256, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        pool = simulate_dataset(10 * arguments.train, 0, arguments.size, Path(directory), arguments.threads)
        test = simulate_dataset(arguments.test, 1, arguments.size, Path(directory), arguments.threads)
        print("| Training | Test | CPU s | Wall s | Peak MB | Flagged |\n|---|---|---|---|---|---|")
        for train_count in (arguments.train, len(pool)):
            train = pool.with_images(pool.images.head(train_count))
            cpu_start = time.process_time()
            wall_start = time.perf_counter()
            report = find_leaks({"train": train}, {}, {"test": test}, [], Leakage(), arguments.threads)
            cpu_seconds = time.process_time() - cpu_start
            wall_seconds = time.perf_counter() - wall_start
            peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(
                f"| {train_count} | {len(test)} | {cpu_seconds:.0f} | {wall_seconds:.0f} | {peak_megabytes:.0f} "
                f"| {report.leaks.height} |"
            )


if __name__ == "__main__":
    main()
