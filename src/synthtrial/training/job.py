"""The entry point that runs one stage of a training run."""

from pathlib import Path

from synthtrial.training.context import StageContext
from synthtrial.training.external import run_external_trainer


class StageJob(StageContext):
    """Produces the outputs of one stage that the run store lacks."""

    def run(self, has_gpu: bool, threads: int, log_file: Path | None = None) -> None:
        """Trains and predicts with `threads` threads, and records the attempt with its `log_file`.

        `has_gpu` tells whether a GPU was allocated to this job.
        """
        with self.stored.record_attempt(log_file):
            if self.stage.settings.network:
                from synthtrial.training.networks import train_and_predict  # Other detector types need no PyTorch.

                train_and_predict(self, has_gpu, threads)
            elif not self.stored.is_recorded() or self.get_missing_predictions():
                run_external_trainer(self, has_gpu and self.stage.settings.device != "cpu")
