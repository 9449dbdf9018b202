"""Finds the near-duplicates between two sets of images: it shortlists pairs, aligns them, and compares their pixels."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from synthtrial.core.cache import NO_CACHE, Cache, ValueCache
from synthtrial.core.files import compute_short_digest
from synthtrial.core.threads import R, T, map_in_threads
from synthtrial.duplicates.align import Alignment, align_by_keypoints, align_by_pose, is_same_alignment
from synthtrial.duplicates.features import Candidate, Features, extract_features
from synthtrial.duplicates.object_index import ObjectIndex
from synthtrial.duplicates.shortlist import KeypointIndex, ThumbnailIndex
from synthtrial.duplicates.verdict import MATCH_KINDS, SHARED_BACKGROUND, MatchKind, Verdict, classify_pair

BLOCK_SIZE = 1000  # images that are indexed at a time, which bounds the memory
# The number of candidates that each index proposes for each query, from each block.
THUMBNAIL_CANDIDATE_COUNT = 2
KEYPOINT_CANDIDATE_COUNT = 4
OBJECT_CANDIDATE_COUNT = 2

Candidates = Sequence[Candidate]
Block = tuple[Candidate, ...]
Units = Mapping[str, str]  # the independent group of each SHA-256. An image without an entry is a group of its own.
NO_UNITS: Units = {}


class Match(NamedTuple):
    """A near-duplicate pair. The last three fields are those of its `Verdict`."""

    query_sha256: str
    reference_sha256: str
    kind: MatchKind
    evidence: str
    is_copy: bool = False


class PairResult(NamedTuple):
    """The verdict on a pair of images, and the alignment under which it was reached."""

    verdict: Verdict
    alignment: Alignment


class AlignmentHints(NamedTuple):
    """The alignments to try for a pair of images, as the indexes suggest them."""

    pose: int | None = None  # for `align_by_pose`
    flips: Sequence[bool] = ()  # for `align_by_keypoints`
    prior: Alignment | None = None  # from another image with the same background


class BlockIndex:
    """The features of a block of reference images, with the three indexes of them."""

    def __init__(self, block: Block, features_by_sha256: dict[str, Features]) -> None:
        self.candidates = block
        self.features = [features_by_sha256[candidate.sha256] for candidate in block]
        self.thumbnails = ThumbnailIndex([features.thumbnail for features in self.features])
        self.keypoints = KeypointIndex(self.features)
        self.objects = ObjectIndex(self.features)


class DuplicateSearch:
    """A near-duplicate search with a cache of its results.

    The matches of a query depend only on its content and on the reference set, not on names, order or threads. They are
    therefore cached, as is the verdict on each pair, and a repeated search opens no image.

    Attributes:
        results: The cached results.
        get_pixel_features: Returns the features of a candidate without keypoints, with an LRU cache.
    """

    def __init__(self, threads: int, cache: Cache = NO_CACHE, results: ValueCache | None = None) -> None:
        """Creates a search on `threads` threads that stores features in `cache`, and verdicts in `results`."""
        self.threads = threads
        self.results = results or ValueCache()
        self._extract_features = partial(extract_features, cache=cache)
        self.get_pixel_features = lru_cache(maxsize=64)(partial(self._extract_features, with_keypoints=False))

    @classmethod
    @contextmanager
    def from_cache(cls, threads: int, cache: Cache) -> Iterator["DuplicateSearch"]:
        """Yields a search on `threads` threads that loads its results from `cache`, and saves new ones on exit."""
        namespace = cache.get_namespace(f"lookalikes-{cv2.__version__}", "duplicates")
        with namespace.open_values("answers") as results:
            yield cls(threads, namespace, results)

    def map_parallel(self, function: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
        """Returns `function` of each of `items`, with one core for each thread. `description` labels the progress."""
        if not items:
            return []
        previous_thread_count = cv2.getNumThreads()
        cv2.setNumThreads(1)  # OpenCV would use every core of the node, whatever the job's allocation.
        try:
            with threadpool_limits(1, "blas"):
                return map_in_threads(function, items, self.threads, description)
        finally:
            cv2.setNumThreads(previous_thread_count)

    def find_matches(
        self, comparisons: Sequence[tuple[Candidates, Candidates]], units: Units = NO_UNITS
    ) -> list[list[Match]]:
        """Returns the sorted matches for each (queries, references) of `comparisons`.

        Two images in the same one of `units` are not compared.
        """
        block_lists = [_split_into_blocks(references) if queries else [] for queries, references in comparisons]
        queries_by_block: dict[Block, set[Candidate]] = {}
        for (queries, _), blocks in zip(comparisons, block_lists, strict=True):
            for block in blocks:
                queries_by_block.setdefault(block, set()).update(queries)
        matches_by_block: dict[Block, list[Match]] = {}
        for batch in _group_into_batches(list(queries_by_block)):
            matches_by_block |= self._search_blocks({block: queries_by_block[block] for block in batch}, units)
        match_lists = []
        for (queries, _), blocks in zip(comparisons, block_lists, strict=True):
            query_hashes = {query.sha256 for query in queries}
            matches = chain.from_iterable(matches_by_block[block] for block in blocks)
            match_lists.append(sorted(match for match in matches if match.query_sha256 in query_hashes))
        return match_lists

    def find_full_frame_matches(self, candidates: Candidates, units: Units = NO_UNITS) -> list[Match]:
        """Returns the matches among `candidates` in different `units`, shortlisted by thumbnails only.

        This needs a few kB of memory for each image, and misses crops and pasted regions.
        """
        ordered = sorted(candidates)
        key = ("full_frame", _hash_candidates(ordered, units))
        matches = self.results.get_or_compute(key, lambda: self._search_thumbnails(ordered, units))
        return [Match(*fields) for fields in matches]

    def _search_thumbnails(self, candidates: Candidates, units: Units) -> list[Match]:
        thumbnails = self.map_parallel(
            lambda candidate: self.get_pixel_features(candidate).thumbnail, candidates, "Reading images"
        )
        thumbnail_index = ThumbnailIndex(thumbnails)

        def load_features(query: Candidate, reference: Candidate) -> tuple[Features, Features]:
            return self.get_pixel_features(query), self.get_pixel_features(reference)

        def match_query(query_index: int) -> list[Match]:
            query = candidates[query_index]
            matches = []
            for index, pose in thumbnail_index.find_candidates(thumbnails[query_index], THUMBNAIL_CANDIDATE_COUNT + 2):
                reference = candidates[index]
                if _is_same_unit(query, reference, units):
                    continue
                result = self._compare_cached(
                    query, reference, partial(load_features, query, reference), AlignmentHints(pose)
                )
                if result and result.verdict.kind:
                    matches.append(_create_match(query, reference, result.verdict))
            return matches

        return list(chain.from_iterable(self.map_parallel(match_query, range(len(candidates)), "Comparing images")))

    def _search_blocks(self, queries_by_block: dict[Block, set[Candidate]], units: Units) -> dict[Block, list[Match]]:
        """Returns the matches in each block. It opens each image once, and only for results that are not cached."""
        blocks = list(queries_by_block)
        block_hashes = [_hash_candidates(block, units) for block in blocks]

        def build_key(query: Candidate, block_number: int) -> object:
            return _hash_candidates([query], units), block_hashes[block_number]

        # Blocks are identified by number here, because hashing a block takes time in proportion to its size.
        pending_queries: dict[int, set[Candidate]] = {}
        for block_number, queries in enumerate(queries_by_block.values()):
            uncached = {query for query in queries if not self.results.has_key(build_key(query, block_number))}
            if uncached:
                pending_queries[block_number] = uncached
        references = sorted(set(chain.from_iterable(blocks[block_number] for block_number in pending_queries)))
        reference_features = self.map_parallel(self._extract_features, references, "Indexing images")
        features_by_sha256 = {
            reference.sha256: features for reference, features in zip(references, reference_features, strict=True)
        }
        indexes = {number: BlockIndex(blocks[number], features_by_sha256) for number in pending_queries}

        def search_query(query: Candidate) -> None:
            features = features_by_sha256.get(query.sha256) or self._extract_features(query)
            for block_number, block_index in indexes.items():
                if query in pending_queries[block_number]:
                    search_block = partial(self._search_index, query, features, block_index, units)
                    self.results.get_or_compute(build_key(query, block_number), search_block)

        self.map_parallel(search_query, sorted(set().union(*pending_queries.values())), "Searching for near-duplicates")
        matches_by_block: dict[Block, list[Match]] = {}
        for block_number, (block, queries) in enumerate(queries_by_block.items()):
            cached_matches = chain.from_iterable(self.results[build_key(query, block_number)] for query in queries)
            matches_by_block[block] = [Match(*fields) for fields in cached_matches]
        return matches_by_block

    def _search_index(self, query: Candidate, features: Features, block_index: BlockIndex, units: Units) -> list[Match]:
        """Returns the matches of `query`, which has `features`, in one block."""
        results: dict[int, PairResult | None] = {}

        def compare_reference(index: int, hints: AlignmentHints) -> None:
            reference = block_index.candidates[index]
            if not _is_same_unit(query, reference, units):
                results[index] = self._compare_cached(
                    query, reference, lambda: (features, block_index.features[index]), hints
                )

        poses = dict(block_index.thumbnails.find_candidates(features.thumbnail, THUMBNAIL_CANDIDATE_COUNT))
        flips: dict[int, list[bool]] = {}
        for index, is_flipped in block_index.keypoints.find_candidates(features, KEYPOINT_CANDIDATE_COUNT):
            flips.setdefault(index, []).append(is_flipped)
        for index in dict.fromkeys([*poses, *flips]):
            compare_reference(index, AlignmentHints(poses.get(index), flips.get(index, [])))

        # The best alignment is a prior for the other images that have the same background.
        alignments = {index: result.alignment for index, result in results.items() if result}
        if alignments:
            best_index = max(alignments, key=lambda index: alignments[index].inlier_count)
            prior = alignments[best_index]
            by_objects = block_index.objects.find_similar_objects(
                features, block_index.features[best_index], prior.homography, OBJECT_CANDIDATE_COUNT
            )
            by_layout = block_index.objects.find_similar_layouts(features, OBJECT_CANDIDATE_COUNT + 1)
            for index in dict.fromkeys([*by_objects, *by_layout]):
                if index not in alignments:
                    compare_reference(index, AlignmentHints(flips=[prior.is_flipped], prior=prior))
        return [
            _create_match(query, block_index.candidates[index], result.verdict)
            for index, result in results.items()
            if result and result.verdict.kind
        ]

    def _compare_cached(
        self,
        query: Candidate,
        reference: Candidate,
        load_features: Callable[[], tuple[Features, Features]],
        hints: AlignmentHints,
    ) -> PairResult | None:
        """Returns the result of `_compare_pair`. It calls `load_features` only if the result is not cached."""

        def compute_result() -> object:
            result = _compare_pair(*load_features(), hints)
            return result and (result.verdict, _serialize_alignment(result.alignment))

        key = (query.cache_key, reference.cache_key, hints.pose, hints.flips, _serialize_alignment(hints.prior))
        cached = self.results.get_or_compute(key, compute_result)
        if not cached:
            return None
        verdict_fields, (homography, inlier_count) = cached
        return PairResult(Verdict(*verdict_fields), Alignment(np.array(homography), inlier_count))


def _serialize_alignment(alignment: Alignment | None) -> object:
    return alignment and (alignment.homography.tolist(), alignment.inlier_count)


def _create_match(query: Candidate, reference: Candidate, verdict: Verdict) -> Match:
    assert verdict.kind
    return Match(query.sha256, reference.sha256, verdict.kind, verdict.evidence, verdict.is_copy)


def _is_same_unit(first: Candidate, second: Candidate, units: Units) -> bool:
    return units.get(first.sha256, first.sha256) == units.get(second.sha256, second.sha256)


def _hash_candidates(candidates: Candidates, units: Units) -> str:
    return compute_short_digest([(candidate.cache_key, units.get(candidate.sha256)) for candidate in candidates])


def _iter_alignments(query: Features, reference: Features, hints: AlignmentHints) -> Iterator[Alignment]:
    if hints.prior:
        yield hints.prior
    if hints.pose is not None:
        yield align_by_pose(query, reference, hints.pose)
    for is_flipped in hints.flips:
        yield from align_by_keypoints(query, reference, is_flipped)


def _compare_pair(query: Features, reference: Features, hints: AlignmentHints) -> PairResult | None:
    """Returns the most severe verdict on `query` and `reference` over the alignments that `hints` suggest."""
    results = []
    background_alignments: list[Alignment] = []
    for alignment in _iter_alignments(query, reference, hints):
        if any(is_same_alignment(alignment, previous, query) for previous in background_alignments):
            continue
        verdict = classify_pair(query, reference, alignment, has_shared_background=bool(background_alignments))
        if verdict is None:
            continue
        results.append(PairResult(verdict, alignment))
        if verdict == SHARED_BACKGROUND:
            background_alignments.append(alignment)
        if verdict.kind == MATCH_KINDS[0]:
            break
    return min(results, key=lambda result: result.verdict.rank, default=None)


def _split_into_blocks(candidates: Candidates) -> list[Block]:
    ordered = sorted(set(candidates))
    block_count = math.ceil(len(ordered) / BLOCK_SIZE)
    return [tuple(ordered[start::block_count]) for start in range(block_count)]


def _group_into_batches(blocks: list[Block]) -> list[list[Block]]:
    """Groups `blocks` up to `BLOCK_SIZE` images, so that small blocks share one pass over the queries."""
    batches: list[list[Block]] = []
    for block in blocks:
        if not batches or sum(map(len, batches[-1])) + len(block) > BLOCK_SIZE:
            batches.append([])
        batches[-1].append(block)
    return batches
