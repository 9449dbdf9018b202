"""Freezes a sample in a manifest, and exports its images for an annotation tool."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from synthtrial.core.columns import select_columns
from synthtrial.core.csv_files import write_csv
from synthtrial.core.errors import UserError, format_list
from synthtrial.core.files import copy_file, hash_file, write_text
from synthtrial.core.ownership import OwnedFiles
from synthtrial.datasets.dataset import Dataset


def freeze_sample(sample: Dataset, manifest: Path, strata: Sequence[str]) -> None:
    """Writes the hashes, paths and `strata` columns of `sample` to `manifest`, unless that file exists.

    Raises a UserError if it exists and lists other images.
    """
    if not manifest.exists():
        write_csv(select_columns(sample.images, ["sha256", "path", *strata]).sort("sha256"), manifest)
        return
    # Only the first hash on each line counts, so that separators, headers and column order do not matter.
    lines = manifest.read_text(encoding="utf-8-sig", errors="replace").lower().splitlines()
    matches = (re.search(r"\b[0-9a-f]{64}\b", line) for line in lines)
    frozen_hashes = {match[0] for match in matches if match}
    if not frozen_hashes:
        raise UserError(f"{manifest} contains no SHA-256. It must be a UTF-8 text file with one hash on each line.")
    paths_by_hash = dict(sample.images.select("sha256", "path").iter_rows())
    if frozen_hashes != paths_by_hash.keys():
        missing_count = len(frozen_hashes - paths_by_hash.keys())
        added_paths = [path for sha256, path in paths_by_hash.items() if sha256 not in frozen_hashes]
        examples = f" ({format_list(added_paths, 3)})" if added_paths else ""
        raise UserError(
            f"the sample differs from the one frozen in {manifest}: {missing_count} of its images are missing, and "
            f"{len(added_paths)} are new{examples}. Restore the data and settings, or remove that manifest to freeze "
            "a new sample."
        )


def export_for_annotation(sample: Dataset, directory: Path, classes: Sequence[str], owned: OwnedFiles) -> None:
    """Copies the images of `sample`, and the list of `classes`, into `directory`.

    The labels are omitted, so that they cannot bias the new annotations. Of earlier copies, only those that `owned`
    records are removed.
    """
    originals = sample.images.select("path", "sha256").rows()
    # Annotation tools show high bit depths as blank images, so they get the 8-bit copies under the original stems.
    sources = sample.converted.images.select("path", "sha256").rows()
    stem_counts = Counter(Path(path).stem.casefold() for path, _ in originals)
    copies = []
    for (path, sha256), (source_path, source_sha256) in zip(originals, sources, strict=True):
        stem = Path(path).stem
        if stem_counts[stem.casefold()] > 1:
            stem = f"{stem}-{sha256[:8]}"
        copy = directory / "images" / f"{stem}{Path(source_path).suffix}"
        if not copy.is_file() or hash_file(copy) != source_sha256:
            copy_file(Path(source_path), copy)
        copies.append(copy)
    owned.clear_directory(directory / "images", keep=copies)
    if not (directory / "classes.txt").exists():  # Once it exists, label files may depend on its order.
        write_text(directory / "classes.txt", "".join(f"{name}\n" for name in classes))
