"""A cached value equals a newly computed one, and is computed only once."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from builders import read_dataset, write_yolo
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from synthtrial.audit.leakage import find_leaks
from synthtrial.core import cache as cache_module
from synthtrial.core.cache import Cache
from synthtrial.core.errors import UserError
from synthtrial.core.pack_files import MAGIC
from synthtrial.duplicates import search
from synthtrial.study.leakage import Leakage
from synthtrial.training import image_cache

ARRAYS = {"a": np.arange(50.0), "b": np.arange(9, dtype=np.uint8).reshape(3, 3)}
VALUE = [1.5, "text"]


@given(st.floats(0, 0.999), st.integers(1, 255), st.booleans())
def test_a_corrupt_entry_is_computed_again(tmp_path_factory, position, mask, is_truncated):
    cache = Cache(tmp_path_factory.mktemp("cache"))
    compute_arrays = Mock(return_value=ARRAYS)
    compute_value = Mock(return_value=VALUE)

    def check_entries(expected_call_count):
        np.testing.assert_equal(dict(cache.get_arrays("key", compute_arrays)), ARRAYS)
        with cache.open_values("values") as values:
            assert values.get_or_compute("key", compute_value) == VALUE
        assert compute_arrays.call_count == expected_call_count
        assert compute_value.call_count == expected_call_count

    check_entries(expected_call_count=1)
    check_entries(expected_call_count=1)
    for path in [path for path in cache.directory.rglob("*") if path.is_file()]:
        content = bytearray(path.read_bytes())
        start = len(MAGIC) if content.startswith(MAGIC) else 0
        index = start + int(position * (len(content) - start))
        content[index] ^= mask
        path.write_bytes(content[:index] if is_truncated else content)
    check_entries(expected_call_count=2)


def test_nothing_is_cached_on_a_nearly_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "MIN_FREE_BYTES", shutil.disk_usage(tmp_path).total)
    assert Cache(tmp_path).get_arrays("key", lambda: ARRAYS) is ARRAYS
    assert list(tmp_path.iterdir()) == []


def test_an_image_is_decoded_once_and_only_if_it_matches_the_checksum(tmp_path, monkeypatch):
    images = read_dataset(write_yolo(tmp_path / "set", 2, 0, size=(400, 300)), "ab").images
    (path, sha256), (_, other_sha256) = images["path", "sha256"].rows()
    cache = Cache(tmp_path / "cache")
    expected = image_cache.load_verified_image(path, sha256, 64)
    load_rgb = Mock(wraps=image_cache.load_rgb)
    monkeypatch.setattr(image_cache, "load_rgb", load_rgb)
    for _ in range(3):
        np.testing.assert_array_equal(image_cache.load_verified_image(path, sha256, 64, cache), expected)
    load_rgb.assert_called_once_with(path)
    assert image_cache.load_verified_image(path, sha256, 96, cache).shape == (72, 96, 3)
    with pytest.raises(UserError) as error:
        image_cache.load_verified_image(path, other_sha256, 64, cache)
    assert path in str(error.value)


def test_a_second_audit_opens_only_new_images(tmp_path, monkeypatch):
    train_directory = write_yolo(tmp_path / "train", 12, 0, size=(160, 128))
    test_directory = write_yolo(tmp_path / "test", 12, 1, size=(160, 128))
    cache = Cache(tmp_path / "cache")
    extract_features = Mock(wraps=search.extract_features)
    monkeypatch.setattr(search, "extract_features", extract_features)

    def run_audit(cache):
        """Returns the leaks, and the paths of the images whose features were requested."""
        extract_features.reset_mock()
        train_sets = {"train": read_dataset(train_directory, "ab")}
        test_sets = {"test": read_dataset(test_directory, "ab")}
        leaks = find_leaks(train_sets, {}, test_sets, [], Leakage(), 2, cache).leaks
        return leaks, [call.args[0].path for call in extract_features.call_args_list]

    for expected_count in (24, 0):
        leaks, opened_paths = run_audit(cache)
        assert leaks.is_empty()
        assert len(opened_paths) == expected_count
    new_path = train_directory / "images/new.png"
    Image.open(test_directory / "images/1_3.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(new_path)
    (train_directory / "labels/new.txt").touch()
    leaks, opened_paths = run_audit(cache)
    assert [path for path in opened_paths if path.startswith(str(train_directory))] == [str(new_path)]
    assert leaks["kind"].to_list() == ["same_picture"]
    assert leaks.equals(run_audit(cache)[0])
    assert leaks.equals(run_audit(Cache())[0])
