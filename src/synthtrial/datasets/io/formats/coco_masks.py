"""Computes the bounding box of a mask in COCO's run-length encoding (RLE)."""

from collections.abc import Iterator
from typing import Any

MAX_COUNT_BITS = 65


def get_mask_box(mask: dict[str, Any]) -> list[int]:
    """Returns left, top, width and height around the foreground of an RLE `mask`, or zeros if it is empty."""
    height, width = map(int, mask["size"])
    counts = mask["counts"]
    counts = list(_decode_counts(counts)) if isinstance(counts, str) else list(map(int, counts))
    if min(counts, default=0) < 0 or sum(counts) != height * width:
        raise ValueError(f"the RLE `counts` do not add up to the mask's `size`, {height} × {width}")
    columns: list[int] = []
    rows: list[int] = []
    offset = 0
    # Runs alternate between background and foreground, and go down each column in turn.
    for index, count in enumerate(counts):
        if index % 2 and count:
            first_column, first_row = divmod(offset, height)
            last_column, last_row = divmod(offset + count - 1, height)
            columns += [first_column, last_column]
            rows += [first_row, last_row] if first_column == last_column else [0, height - 1]
        offset += count
    if not columns:
        return [0, 0, 0, 0]
    return [columns[0], min(rows), columns[-1] - columns[0] + 1, max(rows) - min(rows) + 1]


def _decode_counts(text: str) -> Iterator[int]:
    """Yields the run lengths of a compressed `counts` string.

    A number is a little-endian two's complement in groups of five bits, one group per character from "0" on. The
    sixth bit indicates that more groups follow. From the fourth number on, each is relative to the count two before it.
    """
    counts: list[int] = []
    value = 0
    bit_count = 0
    for character in text:
        has_more, group = divmod(ord(character) - ord("0"), 32)
        if has_more not in (0, 1) or bit_count > MAX_COUNT_BITS:
            raise ValueError("the RLE `counts` are not in COCO's compressed form")
        value += group << bit_count
        bit_count += 5
        if has_more:
            continue
        if group >= 16:
            value -= 1 << bit_count
        counts.append(value + counts[-2] if len(counts) > 2 else value)
        yield counts[-1]
        value = 0
        bit_count = 0
