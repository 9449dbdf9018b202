"""Finds the images within one set that are not independent of each other."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from synthtrial.design.purposes import SearchDepth
from synthtrial.duplicates import align
from synthtrial.duplicates.features import Candidate
from synthtrial.duplicates.frames import find_frame_links
from synthtrial.duplicates.search import BLOCK_SIZE, DuplicateSearch, Match, Units
from synthtrial.duplicates.verdict import classify_pair

MAX_FULL_SEARCH_COUNT = 3000  # images. The cost of comparing each with all others is superlinear.
MAX_MISMATCH_COUNT = 50  # after which the remaining images with identical labels are assumed to be no copies
LinkKind = Literal["copy", "lookalike", "frame"]


class DuplicateLink(NamedTuple):
    """Two images that belong to the same independent group."""

    first_sha256: str
    second_sha256: str
    kind: LinkKind

    @classmethod
    def from_match(cls, match: Match) -> "DuplicateLink":
        """Returns the link between the two images of `match`."""
        return cls(match.query_sha256, match.reference_sha256, "copy" if match.is_copy else "lookalike")


def find_duplicate_links(
    candidates: Sequence[Candidate],
    series: Mapping[str, str],
    depth: SearchDepth,
    units: Units,
    search: DuplicateSearch,
) -> Iterator[DuplicateLink]:
    """Yields the links between copies, video frames and near-duplicates.

    Args:
        candidates: The images, in the order of their names.
        series: The name of the series in which each file is numbered, by SHA-256.
        depth: `copies` finds only copies, and `thorough` also runs the full search. Unless it is `thorough`, only
            images whose labels suggest a link are opened, so that a typical set costs almost nothing.
        units: The known independent groups. The full search skips pairs within one group.
        search: Provides the threads, the features and the cache.
    """
    copy_groups = DisjointSet(candidate.sha256 for candidate in candidates)
    find_copies = partial(_find_copies_cached, search=search)
    for links in search.map_parallel(find_copies, _group_by_labels(candidates), "Searching for copies"):
        for link in links:
            copy_groups.merge(link.first_sha256, link.second_sha256)
            yield link
    if depth == "copies":
        return
    representatives = set(map(min, copy_groups.subsets()))
    distinct = [candidate for candidate in candidates if candidate.sha256 in representatives]

    distinct_series = [series[candidate.sha256] for candidate in distinct]
    for first_index, second_index in find_frame_links(distinct, distinct_series, depth == "thorough", search):
        yield DuplicateLink(distinct[first_index].sha256, distinct[second_index].sha256, "frame")

    if depth == "thorough":
        chunk_size = MAX_FULL_SEARCH_COUNT if len(distinct) <= MAX_FULL_SEARCH_COUNT else BLOCK_SIZE
        for start in range(0, len(distinct), chunk_size):
            chunk = distinct[start : start + chunk_size]
            [matches] = search.find_matches([(chunk, chunk)], units)
            yield from map(DuplicateLink.from_match, matches)
        if len(distinct) > chunk_size:
            yield from map(DuplicateLink.from_match, search.find_full_frame_matches(distinct, units))


def _group_by_labels(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """Returns the groups of two or more labeled `candidates` whose boxes are equal to three decimals."""
    groups = defaultdict(list)
    for candidate in sorted(candidates):
        coordinates = tuple(round(value, 3) for box in candidate.objects_cxcywh for value in box)
        groups[coordinates].append(candidate)
    return [group for coordinates, group in groups.items() if coordinates and len(group) > 1]


def _find_copies_cached(group: list[Candidate], search: DuplicateSearch) -> list[DuplicateLink]:
    key = ("copies", [candidate.cache_key for candidate in group])
    return [
        DuplicateLink(*fields) for fields in search.results.get_or_compute(key, lambda: _find_copies(group, search))
    ]


def _find_copies(group: list[Candidate], search: DuplicateSearch) -> list[DuplicateLink]:
    """Links each image of `group` to the first of the three most recent originals that it is a copy of."""
    originals = group[:1]
    links = []
    for candidate in group[1:]:
        query = search.get_pixel_features(candidate)
        for original in originals[-3:]:
            reference = search.get_pixel_features(original)
            verdict = classify_pair(query, reference, align.align_by_pose(query, reference, 0))
            if verdict and verdict.is_copy:
                links.append(DuplicateLink(candidate.sha256, original.sha256, "copy"))
                break
        else:
            originals.append(candidate)
            if len(originals) > MAX_MISMATCH_COUNT + len(links):
                break
    return links
