"""Downloads and verifies pretrained weights."""

import json
import re
import shutil
import zipfile
import zlib
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from synthtrial.core.errors import UserError
from synthtrial.core.files import atomic_write, hash_file, hash_path, try_read_json, write_text

YOLO_RELEASE = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
PINNED_COMMITS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
}
COMMIT_PATTERN = re.compile("[0-9a-f]{40}")
REVISION_FILE = ".revision.json"  # A hidden file is no part of its directory's hash, and so of no run's key.
TIMEOUT_SECONDS = 120  # without receiving any data


class HubFile(NamedTuple):
    """The location of a file on the Hugging Face Hub."""

    repo_id: str
    filename: str
    revision: str


@dataclass(frozen=True)
class Download:
    """A file of pretrained weights and its source."""

    file: str  # relative to the download directory
    url: str
    sha256: str = ""  # the full hash, or the prefix that the publisher provides
    hub_file: HubFile | None = None

    @property
    def offline_hint(self) -> str:
        """A sentence that names the setting for training without this download, or an empty string."""
        if self.url.startswith(YOLO_RELEASE):
            setting = f"model: {Path(self.file).stem}.yaml"
        elif self in DOWNLOADS.values():
            setting = "weights: random"
        else:
            return ""
        return (
            " Or train from scratch, which needs many more steps, with this line in the detector's settings:\n"
            f"    {setting}"
        )

    def is_intact(self, path: Path) -> bool:
        """Returns whether the file at `path` has the expected hash or, where none is known, is complete and valid."""
        if not path.is_file():
            return False
        return hash_file(path).startswith(self.sha256) if self.sha256 else is_valid_file(path)


def build_hub_download(model: str, file: str, saved_as: str, sha256: str = "", revision: str | None = None) -> Download:
    """Returns the download of `file` from the repository `model` on the Hugging Face Hub, stored as `saved_as`."""
    revision = revision or PINNED_COMMITS.get(model, "main")
    url = f"https://huggingface.co/{model}/resolve/{revision}/{file}"
    return Download(saved_as, url, sha256, HubFile(model, file, revision))


DOWNLOADS = {
    "yolov8n.pt": Download(
        "yolov8n.pt", f"{YOLO_RELEASE}/yolov8n.pt", "f59b3d833e2ff32e194b5bb8e08d211dc7c5bdf144b90d2c8412c47ccfc83b36"
    ),
    "resnet50-coco": Download(
        "resnet50-coco.pth", "https://download.pytorch.org/models/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth", "258fb6c6"
    ),
    "resnet50-imagenet": build_hub_download(
        "timm/resnet50.tv_in1k",
        "model.safetensors",
        "resnet50-imagenet.safetensors",
        "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
    ),
    "resnet18-imagenet": build_hub_download(
        "timm/resnet18.a1_in1k",
        "model.safetensors",
        "resnet18-imagenet.safetensors",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
}


def get_download(name: str) -> Download:
    """Returns the built-in download `name`, or else the file of that name in Ultralytics' release."""
    return DOWNLOADS.get(name) or Download(name, f"{YOLO_RELEASE}/{name}")


def fetch_download(download: Download, target: Path) -> None:
    """Writes `download` to `target`, which is created only if the file is complete and valid."""
    with atomic_write(target) as temporary_path:
        try:
            if download.hub_file:
                _copy_from_hub(download, download.hub_file, target, temporary_path)
            else:
                _copy_from_url(download.url, temporary_path)
        except (OSError, HTTPException) as error:
            raise UserError(
                f"Could not download {download.url} ({error}). Download it elsewhere, and set its path as the "
                f"detector's `model` or `weights`.{download.offline_hint}"
            ) from None
        verify_sha256(temporary_path, download.sha256, download.url)
        if not download.sha256 and not is_valid_file(temporary_path):
            raise UserError(
                f"The download of {download.url} is not a complete {target.suffix} file, and was discarded. "
                "Run the study again, and check any proxy if this recurs."
            )


def _copy_from_url(url: str, target: Path) -> None:
    from urllib.request import urlopen  # Not at the top: the Snakefile imports this module.

    with urlopen(url, timeout=TIMEOUT_SECONDS) as response, target.open("wb") as stream:
        shutil.copyfileobj(response, stream)
        expected_size = response.headers.get("Content-Length")
        if expected_size and stream.tell() != int(expected_size):
            raise OSError(f"the connection closed after {stream.tell()} of {expected_size} bytes")


def _copy_from_hub(download: Download, hub_file: HubFile, target: Path, temporary_path: Path) -> None:
    from huggingface_hub import hf_hub_download

    try:
        commit = _resolve_commit(hub_file, target.parent)
        cached_path = hf_hub_download(hub_file.repo_id, hub_file.filename, revision=commit)
        shutil.copyfile(cached_path, temporary_path)
        if not download.is_intact(temporary_path):  # The library does not check the files in its cache.
            cached_path = hf_hub_download(hub_file.repo_id, hub_file.filename, revision=commit, force_download=True)
            shutil.copyfile(cached_path, temporary_path)
    except Exception as error:  # The library also raises the exceptions of its HTTP and Xet clients.
        raise OSError(" ".join(str(error).split())) from error


def _resolve_commit(hub_file: HubFile, model_directory: Path) -> str:
    """Returns the commit to download. That of a branch or tag is recorded, so a model's files all come from one."""
    from huggingface_hub import hf_hub_download

    if COMMIT_PATTERN.fullmatch(hub_file.revision):
        return hub_file.revision
    revision_file = model_directory / REVISION_FILE
    commit = str((try_read_json(revision_file) or {}).get("commit"))
    if not COMMIT_PATTERN.fullmatch(commit):
        # The library's cache holds the file in snapshots/<commit>/, and also answers offline.
        commit = Path(hf_hub_download(hub_file.repo_id, hub_file.filename, revision=hub_file.revision)).parent.name
        write_text(revision_file, json.dumps({"commit": commit}))
    return commit


def is_valid_file(path: Path) -> bool:
    """Returns whether `path` is a complete file of the format that its suffix names. No tensor is loaded."""
    from safetensors import SafetensorError, safe_open

    try:
        if path.suffix == ".json":
            return try_read_json(path) is not None
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy"):  # The header must account for every byte of the file.
                return True
        if path.suffix in (".pt", ".pth"):
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
    except (SafetensorError, zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError):
        return False
    return path.stat().st_size > 0


def verify_sha256(path: Path, expected_prefix: str | None, source: object) -> str:
    """Returns the SHA-256 of `path`. Raises `UserError`, naming `source`, unless it starts with `expected_prefix`."""
    sha256 = hash_path(path)
    if not sha256.startswith(expected_prefix or ""):
        raise UserError(f"{source} has SHA-256 {sha256}, but {expected_prefix} is expected. It is a different file.")
    return sha256
