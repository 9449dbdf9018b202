"""Downloads from a loopback server, which also mocks the Hugging Face Hub."""

import hashlib
import http.server
import io
import json
import sys
import threading
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from builders import run_command

from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_path
from synthtrial.detectors.downloads import DOWNLOADS, Download, fetch_download
from synthtrial.detectors.transformers import Transformers

FETCH_MODEL = """
import sys
from pathlib import Path
from synthtrial.detectors.downloads import fetch_download
from synthtrial.detectors.transformers import Transformers

for download in Transformers(type="transformers", model="lab/model").get_downloads():
    if not download.is_intact(Path("weights", download.file)):
        fetch_download(download, Path("weights", download.file))
"""


def make_archive():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("model/data.pkl", np.random.default_rng(0).bytes(4000))
    return stream.getvalue()


CONTENTS = {
    "model.pt": make_archive(),
    "model.safetensors": safetensors.numpy.save({"weight": np.arange(500.0)}),
    "config.json": json.dumps({"model_type": "detr"}).encode(),
    "preprocessor_config.json": json.dumps({"do_pad": True}).encode(),
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        body = server.body or CONTENTS.get(self.path.rpartition("/")[2])
        if body is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        if "/resolve/" in self.path:
            self.send_header("X-Repo-Commit", self.path.split("/")[-2].replace("main", server.commit))
        if server.sends_length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if server.truncates else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        server.commit = "a" * 40
        server.body = None
        server.sends_length = True
        server.truncates = False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("sends_length", [True, False])
@pytest.mark.parametrize("name", CONTENTS)
def test_an_interrupted_download_without_a_hash_is_not_kept(server, tmp_path, name, sends_length):
    server.sends_length = sends_length
    server.truncates = True
    download = Download(name, f"{server.url}/{name}")
    with pytest.raises(UserError, match=name):
        fetch_download(download, tmp_path / name)
    assert not (tmp_path / name).exists()
    server.truncates = False
    fetch_download(download, tmp_path / name)
    assert (tmp_path / name).read_bytes() == CONTENTS[name]


@pytest.mark.parametrize("name", CONTENTS)
def test_a_login_page_is_not_kept_as_a_download(server, tmp_path, name):
    server.body = b"<html>Sign in to the proxy</html>"
    with pytest.raises(UserError, match=name):
        fetch_download(Download(name, f"{server.url}/{name}"), tmp_path / name)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", CONTENTS)
def test_every_truncation_of_a_stored_download_is_detected(tmp_path, name):
    download = Download(name, "")
    content = CONTENTS[name]
    for size in [0, len(content) - 1, *np.random.default_rng(0).integers(len(content), size=20)]:
        (tmp_path / name).write_bytes(content[:size])
        assert not download.is_intact(tmp_path / name)
    (tmp_path / name).write_bytes(content)
    assert download.is_intact(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "sha256", "expected_pattern"), [("model.pt", "00000000", "SHA-256.*00000000"), ("absent.pt", "", "404")]
)
def test_a_download_with_a_wrong_hash_or_url_leaves_no_file(server, tmp_path, name, sha256, expected_pattern):
    with pytest.raises(UserError, match=rf"{name}.*{expected_pattern}"):
        fetch_download(Download("", f"{server.url}/{name}", sha256), tmp_path / "weights" / "model.pt")
    assert not list((tmp_path / "weights").iterdir())


def test_a_download_with_the_expected_hash_is_kept(server, tmp_path):
    server.body = b"weights"
    download = Download("", f"{server.url}/model.pt", hashlib.sha256(server.body).hexdigest())
    fetch_download(download, tmp_path / "model.pt")
    assert (tmp_path / "model.pt").read_bytes() == b"weights"


def test_the_built_in_hub_downloads_name_a_commit():
    downloads = [
        *DOWNLOADS.values(),
        *Transformers(type="transformers", model="facebook/detr-resnet-50").get_downloads(),
    ]
    assert [len(download.hub_file.revision) for download in downloads if download.hub_file] == [40] * 5


def test_model_revisions_have_separate_directories(tmp_path):
    settings = Transformers(type="transformers", model="lab/model", revision="v2")
    assert {download.hub_file.revision for download in settings.get_downloads()} == {"v2"}
    model_directory = settings.get_initial_weights_path(None, tmp_path)
    assert {(tmp_path / download.file).parent for download in settings.get_downloads()} == {model_directory}
    assert settings.model_copy(update={"revision": None}).get_initial_weights_path(None, tmp_path) != model_directory


def test_a_hub_model_is_repaired_from_the_commit_of_the_first_download(server, tmp_path):
    environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    environment["HF_HUB_ETAG_TIMEOUT"] = "10"
    expected_directory = tmp_path / "expected"
    expected_directory.mkdir()
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        (expected_directory / name).write_bytes(CONTENTS[name])
    model_directory = tmp_path / "weights/lab/model"
    run_command(sys.executable, "-c", FETCH_MODEL, cwd=tmp_path, env=environment)
    assert hash_path(model_directory) == hash_path(expected_directory)  # The run key holds this hash.

    server.commit = "b" * 40
    server.paths.clear()
    for path in [model_directory / "model.safetensors", *tmp_path.glob("hub/**/snapshots/*/model.safetensors")]:
        path.resolve().chmod(0o644)
        path.write_bytes(CONTENTS["model.safetensors"][:100])
    run_command(sys.executable, "-c", FETCH_MODEL, cwd=tmp_path, env=environment)
    assert hash_path(model_directory) == hash_path(expected_directory)
    assert {path.split("/")[-2] for path in server.paths if "/resolve/" in path} == {"a" * 40}
