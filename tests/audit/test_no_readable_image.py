import pytest

from synthtrial.audit.standalone import audit_paths
from synthtrial.core.errors import UserError
from synthtrial.core.results import Results
from synthtrial.study.leakage import Leakage
from synthtrial.study.reading import Read


def test_a_dataset_without_a_decodable_image_is_rejected_with_the_format(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    (directory / "image.heif").write_bytes(b"\0\0\0\x18ftypheic")
    (directory / "image.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(UserError, match="HEIC"):
        audit_paths(Read(read=directory), None, Results(tmp_path / "audit"), 1, 64, Leakage())
