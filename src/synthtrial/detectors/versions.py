"""The version of the training code and the training engine, which each run's record stores."""

from synthtrial.detectors.kind import Json

# Raise it when a change alters the weights that training produces, and stored runs are still to be reused.
# tests/training/test_training_version.py fails until a change to the training code has that decision recorded.
TRAINING_VERSION = 3

EAGER_ENGINE = "eager"
CUDA_GRAPH_ENGINE = "cuda_graph"
EXTERNAL_ENGINE = "external"  # a program or plug-in with a training loop of its own

# Releases before 0.3 recorded no training version, and both recorded themselves as 0.1.0.
UNRECORDED_VERSIONS = {"0.1.0": 1, "0.2.0": 2}


def get_release(record: Json) -> str:
    """Returns the release of synthtrial that wrote `record`."""
    if "training_version" in record:
        return record["versions"]["synthtrial"]
    # Only release 0.1.0 named OpenCV by its distribution.
    return "0.1.0" if "opencv-python-headless" in record["versions"] else "0.2.0"


def get_training_version(record: Json) -> int:
    """Returns the version of the training code that wrote `record`."""
    return record.get("training_version") or UNRECORDED_VERSIONS[get_release(record)]


def get_engine(record: Json) -> str:
    """Returns the engine that trained the stage of `record`. For earlier releases it follows from the settings."""
    if "engine" in record:
        return record["engine"]
    if record["weights_sha256"] is None:
        return EXTERNAL_ENGINE
    return CUDA_GRAPH_ENGINE if record["settings"].get("fast_gpu") and record["device"] == "cuda" else EAGER_ENGINE
