"""Only files that synthtrial wrote and recorded are replaced or deleted."""

import multiprocessing
import zlib

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthtrial.core.cache import Cache, delete_entries, list_entries
from synthtrial.core.errors import CorruptFileError, UserError
from synthtrial.core.files import write_symlink, write_text
from synthtrial.core.journal import Journal
from synthtrial.core.ownership import FileState, OwnedFiles
from synthtrial.core.tables import read_table, write_table

NAMES = ["a.txt", "figures/a.txt", "figures/deep/b.txt", "datasets/d/a.txt", "store/k/a.txt"]
ACTIONS = ["product_writes", "product_clears", "user_writes", "user_deletes"]


def write_recorded(root, name, text):
    with OwnedFiles(root).record_writes():
        write_text(root / name, text)


def read_contents(root):
    return {path.read_text() for path in root.rglob("*.txt")}


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.sampled_from(NAMES)), max_size=25))
def test_no_sequence_of_writes_and_deletions_loses_the_users_content(tmp_path_factory, steps):
    root = tmp_path_factory.mktemp("results")
    user_contents = set()
    for index, (action, name) in enumerate(steps):
        path = root / name
        if action.startswith("user") and path.exists():
            user_contents.discard(path.read_text())
            path.unlink()
        if action == "user_writes":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"user {index}")
            user_contents.add(f"user {index}")
        elif action == "product_clears":
            OwnedFiles(root).clear_directory(path.parent)
            assert not path.exists() or path.read_text() in user_contents
        elif action == "product_writes" and OwnedFiles(root).get_state(path) is FileState.FOREIGN:
            with pytest.raises(UserError):
                write_recorded(root, name, f"product {index}")
        elif action == "product_writes":
            write_recorded(root, name, f"product {index}")
            assert path.read_text() == f"product {index}"
        assert user_contents <= read_contents(root)


def test_a_foreign_file_is_neither_replaced_nor_moved(tmp_path):
    (tmp_path / "metrics.txt").write_text("user")
    with pytest.raises(UserError, match=r"metrics\.txt"):
        write_recorded(tmp_path, "metrics.txt", "product")
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.txt"]
    assert (tmp_path / "metrics.txt").read_text() == "user"


def test_an_edited_file_is_moved_to_modified_before_it_is_replaced(tmp_path):
    write_recorded(tmp_path, "tables/scores.txt", "first")
    (tmp_path / "tables/scores.txt").write_text("edited")
    write_recorded(tmp_path, "tables/scores.txt", "second")
    assert [path.read_text() for path in tmp_path.glob("modified/tables/scores.*.txt")] == ["edited"]
    assert (tmp_path / "tables/scores.txt").read_text() == "second"


def test_a_path_is_foreign_again_once_the_file_is_deleted_and_the_journal_compacted(tmp_path):
    write_recorded(tmp_path, "a.txt", "product")
    (tmp_path / "a.txt").unlink()
    OwnedFiles(tmp_path).compact_journals()
    (tmp_path / "a.txt").write_text("user")
    assert OwnedFiles(tmp_path).get_state(tmp_path / "a.txt") is FileState.FOREIGN


def test_an_earlier_content_counts_as_modified_once_the_journal_is_compacted(tmp_path):
    for text in ("first", "second"):
        write_recorded(tmp_path, "a.txt", text)
    OwnedFiles(tmp_path).compact_journals()
    (tmp_path / "a.txt").write_text("first")
    assert OwnedFiles(tmp_path).get_state(tmp_path / "a.txt") is FileState.MODIFIED


def test_deleting_a_link_leaves_the_target(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "image.txt").write_text("user")
    owned = OwnedFiles(tmp_path / "results")
    with owned.record_writes():
        write_symlink(tmp_path / "results" / "runs" / "link", tmp_path / "data")
    owned.clear_directory(tmp_path / "results" / "runs")
    assert not (tmp_path / "results" / "runs").exists()
    assert read_contents(tmp_path) == {"user"}


def test_concurrent_writers_lose_no_entry(tmp_path):
    def write_many(worker_index):
        for index in range(50):
            write_recorded(tmp_path, f"runs/{worker_index}-{index}.txt", "product")

    workers = [multiprocessing.get_context("fork").Process(target=write_many, args=[index]) for index in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(OwnedFiles(tmp_path).list_files(tmp_path / "runs")) == 200


def test_an_incomplete_line_in_a_journal_loses_only_one_entry(tmp_path):
    Journal(tmp_path).append([("a", "1"), ("b", "2")])
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    Journal(tmp_path).append([("c", "3")])
    journal = Journal(tmp_path)
    assert journal.load() == {"a": {"1"}, "c": {"3"}}
    assert journal.is_corrupt


def test_the_cache_deletes_only_cache_entries(tmp_path):
    old_directory = tmp_path / "pixels" / ("0" * 20)
    Cache(old_directory).get_table("key", lambda: pl.DataFrame({"a": [1]}))
    release_0_2_path = old_directory / "ee" / ("e" * 20)
    release_0_2_path.parent.mkdir()
    release_0_2_path.write_bytes(zlib.crc32(b"pixels").to_bytes(4) + b"pixels")
    old_paths = list_entries(tmp_path)
    assert len(old_paths) == 3
    foreign_paths = [tmp_path / "pixels" / "mine" / "a.txt", tmp_path / "hub.txt"]
    foreign_paths += [old_directory / "ff" / ("f" * 20), old_directory / f"pack-{'f' * 32}"]
    for path in foreign_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user")
    Cache(tmp_path).get_namespace("pixels").get_table("key", lambda: pl.DataFrame({"a": [1]}))
    assert not any(path.exists() for path in old_paths)
    delete_entries(list_entries(tmp_path), tmp_path)
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(foreign_paths)


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_a_table_with_one_changed_byte_reads_the_same_or_names_the_path(tmp_path_factory, position, mask):
    path = tmp_path_factory.mktemp("tables") / "scores.parquet"
    table = pl.DataFrame({"score": [index / 7 for index in range(200)], "name": ["0" * 64] * 200})
    write_table(table, path)
    assert pl.read_parquet(path).equals(table)
    content = bytearray(path.read_bytes())
    content[int(position * len(content))] ^= mask
    path.write_bytes(content)
    try:
        assert read_table(path).equals(table)
    except CorruptFileError as error:
        assert str(path) in str(error)
