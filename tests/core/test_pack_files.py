"""Entries are shared between processes through a few files, and a corrupt file never yields wrong content."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthtrial.core import pack_files
from synthtrial.core.cache import Cache
from synthtrial.core.pack_files import PackStore


def build_entry(number):
    return number.to_bytes(10), f"content {number}".encode() * (1 + number % 7)


def write_entries(store, numbers):
    for number in numbers:
        store.write_entry(*build_entry(number))


def fill_cache(directory, numbers):
    def store_number(number):
        return Cache(directory).get_arrays(number, lambda: {"value": np.array([number])})

    store_number(numbers[0])
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(store_number, numbers))


@pytest.fixture
def unthrottled(monkeypatch):
    monkeypatch.setattr(pack_files, "MAX_REFRESH_TIME_FRACTION", float("inf"))


def test_forked_processes_write_two_files_each_and_share_all_entries(tmp_path, unthrottled):
    fill_cache(tmp_path, [0])
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=fill_cache, args=(tmp_path, range(start, 600, 3))) for start in (1, 2, 3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    compute = Mock()
    assert [Cache(tmp_path).get_arrays(number, compute)["value"].item() for number in range(600)] == list(range(600))
    compute.assert_not_called()
    assert len(list(tmp_path.iterdir())) == 2 * 4


def test_an_entry_of_another_process_is_not_stored_again(tmp_path, unthrottled):
    second_store = PackStore(tmp_path)
    assert second_store.read_entry(build_entry(1)[0]) is None
    write_entries(PackStore(tmp_path), [1])
    write_entries(second_store, [1])
    assert len(list(tmp_path.iterdir())) == 2


def test_a_partly_written_index_record_is_read_when_it_is_complete(tmp_path, unthrottled):
    write_entries(PackStore(tmp_path), [1, 2])
    (index_path,) = tmp_path.glob("index-*")
    index = index_path.read_bytes()
    index_path.write_bytes(index[:-5])
    reader = PackStore(tmp_path)
    digest, content = build_entry(2)
    assert reader.read_entry(digest) is None
    index_path.write_bytes(index)
    assert reader.read_entry(digest) == content


@given(st.sampled_from(["pack", "index"]), st.floats(0, 0.999), st.integers(1, 255))
def test_one_corrupt_byte_loses_at_most_one_entry_until_it_is_stored_again(tmp_path_factory, kind, position, mask):
    directory = tmp_path_factory.mktemp("packs")
    write_entries(PackStore(directory), range(10))
    (path,) = directory.glob(f"{kind}-*")
    content = bytearray(path.read_bytes())
    content[int(position * len(content))] ^= mask
    path.write_bytes(content)
    expected_entries = dict(map(build_entry, range(10)))
    store = PackStore(directory)
    mismatches = [store.read_entry(digest) for digest in expected_entries if not is_stored(store, digest)]
    assert mismatches in ([], [None])
    write_entries(store, range(10))
    new_store = PackStore(directory)
    assert {digest: new_store.read_entry(digest) for digest in expected_entries} == expected_entries


def is_stored(store, digest):
    return store.read_entry(digest) == build_entry(int.from_bytes(digest))[1]


def test_a_failed_write_ends_writing_and_keeps_earlier_entries(tmp_path, monkeypatch):
    store = PackStore(tmp_path)
    write_entries(store, [1])
    append_bytes = Mock(side_effect=OSError("Disk quota exceeded"))
    monkeypatch.setattr(pack_files, "_append_bytes", append_bytes)
    write_entries(store, [2, 3])
    assert append_bytes.call_count == 1
    assert is_stored(store, build_entry(1)[0])
    assert store.read_entry(build_entry(2)[0]) is None


def test_entries_are_stored_again_after_the_files_are_deleted(tmp_path):
    store = PackStore(tmp_path)
    write_entries(store, [1, 2])
    for path in tmp_path.iterdir():
        path.unlink()
    write_entries(store, [2])
    assert store.read_entry(build_entry(1)[0]) is None
    assert is_stored(store, build_entry(2)[0])
    assert is_stored(PackStore(tmp_path), build_entry(2)[0])
