"""Detects data leakage between training, validation and test sets, and lists the images to exclude."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product

import polars as pl

from synthtrial.audit.allow_list import AllowList
from synthtrial.audit.leak_findings import summarize_leaks
from synthtrial.audit.leak_types import Comparison, ImageSet, Leak
from synthtrial.core.cache import NO_CACHE, Cache
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.naming import normalize_name
from synthtrial.datasets.lineage import ImagesBySource, Lineage, Source
from synthtrial.duplicates.search import DuplicateSearch, Match
from synthtrial.study.leakage import LEAK_KINDS, Leakage, LeakKind
from synthtrial.study.references import DatasetReference

LEAKS_SCHEMA = pl.Schema(
    dict.fromkeys(["train_path", "eval_path", "kind", "evidence", "train_dataset", "eval_dataset"], pl.String)
    | dict.fromkeys(["train_sha256", "eval_sha256"], pl.String)
    | dict.fromkeys(["allowed", "stops"], pl.Boolean)
)
EXCLUDE_SCHEMA = pl.Schema({"sha256": pl.String, "path": pl.String})
TRANSITIVE_EVIDENCE = "one unit, through a chain of frames or look-alikes"
SearchKey = tuple[str, str]


@dataclass(frozen=True)
class LeakReport:
    """The result of `find_leaks`."""

    leaks: pl.DataFrame
    """A table of `LEAKS_SCHEMA`. Where an image leaks into a whole group, one member represents the group."""
    findings: tuple[Finding, ...]
    exclude: pl.DataFrame
    """The source images to exclude. `sha256` is null where it would also match an evaluation image."""


def find_leaks(
    training: dict[str, Dataset],
    validation: dict[str, Dataset],
    tests: dict[str, Dataset],
    sources: Sequence[Dataset],
    leakage: Leakage,
    threads: int,
    cache: Cache = NO_CACHE,
) -> LeakReport:
    """Returns the leaks from `training` into `validation` and `tests`, from `validation` into `tests`, and in `tests`.

    The keys of these are references such as `photos.train`. `sources` are the datasets in which parent images are
    looked up, each after those from which it is derived. `leakage` says which leaks are allowed. The near-duplicate
    search uses `threads` and `cache`.
    """
    lineage = Lineage([*tests.values(), *validation.values(), *sources, *training.values()])
    training_sets = _build_image_sets(training, lineage)
    validation_sets = _build_image_sets(validation, lineage)
    test_sets = _build_image_sets(tests, lineage)
    comparisons = _list_comparisons(training_sets, validation_sets, test_sets)
    matches = _search_near_duplicates(comparisons, lineage, threads, cache)
    eval_hashes = {source.sha256 for image_set in validation_sets + test_sets for source in image_set.images_by_source}

    allow_list = AllowList(leakage)
    findings: list[Finding] = []
    rows = []
    exclusions = set()
    for comparison in comparisons:
        leaks = list(_find_direct_leaks(comparison, matches[_get_search_key(comparison)], allow_list))
        leaks += list(_find_transitive_leaks(comparison, leaks, allow_list))
        leaks.sort(key=lambda leak: (leak.is_allowed, LEAK_KINDS.index(leak.kind)))
        blocking_leaks = [leak for leak in leaks if comparison.is_blocking and not leak.is_allowed]
        removable_sources = _find_removable_sources(comparison, blocking_leaks)
        for source in removable_sources:
            exclusions.add((None if source.sha256 in eval_hashes else source.sha256, source.path))
        findings += summarize_leaks(comparison, leaks, {source.sha256 for source in removable_sources})
        rows += [_create_row(comparison, leak) for leak in leaks]
    findings += allow_list.check_unused_pairs()
    leak_table = pl.DataFrame(rows, schema=LEAKS_SCHEMA, orient="row").unique(
        ["train_dataset", "eval_dataset", "train_path", "eval_path"], keep="first", maintain_order=True
    )
    exclude_table = pl.DataFrame(list(exclusions), schema=EXCLUDE_SCHEMA, orient="row").sort("path")
    return LeakReport(leak_table, tuple(findings), exclude_table)


def _build_image_sets(datasets: dict[str, Dataset], lineage: Lineage) -> list[ImageSet]:
    return [
        ImageSet(DatasetReference(name), lineage.group_by_source(dataset), _get_units(dataset))
        for name, dataset in datasets.items()
    ]


def _get_units(dataset: Dataset) -> dict[str | None, str]:
    source_images = dataset.images.filter(pl.col("parents").list.contains(pl.col("sha256")))
    return dict(source_images.select("image_id", "unit").iter_rows())


def _list_comparisons(training: list[ImageSet], validation: list[ImageSet], tests: list[ImageSet]) -> list[Comparison]:
    blocking_pairs = [*product(training, validation + tests), *product(validation, tests)]
    comparisons = [Comparison(first, second, is_blocking=True) for first, second in blocking_pairs]
    comparisons += [Comparison(first, second, is_blocking=False) for first, second in combinations(tests, 2)]
    return [comparison for comparison in comparisons if not _is_across_folds(comparison)]


def _is_across_folds(comparison: Comparison) -> bool:
    """Returns whether the sets are of different folds. Those overlap by design, and no model sees both."""
    folds = {comparison.train.name.fold, comparison.evaluation.name.fold} - {None}
    return len(folds) > 1


def _get_search_key(comparison: Comparison) -> SearchKey:
    """Returns a key that comparisons share if one search serves them all.

    A training set that is the same in all folds is searched once against the evaluation images of all folds.
    """
    train_name = comparison.train.name
    eval_name = comparison.evaluation.name
    return train_name, eval_name if train_name.fold else eval_name.declared


def _search_near_duplicates(
    comparisons: list[Comparison], lineage: Lineage, threads: int, cache: Cache
) -> dict[SearchKey, list[Match]]:
    searches: dict[SearchKey, tuple[ImagesBySource, ImagesBySource]] = {}
    for comparison in comparisons:
        _, eval_images = searches.setdefault(_get_search_key(comparison), (comparison.train.images_by_source, {}))
        eval_images.update(comparison.evaluation.images_by_source)
    with DuplicateSearch.from_cache(threads, cache) as search:
        candidates = [
            (lineage.get_candidates(train_images), lineage.get_candidates(eval_images))
            for train_images, eval_images in searches.values()
        ]
        matches = search.find_matches(candidates)
    return dict(zip(searches, matches, strict=True))


def _find_direct_leaks(comparison: Comparison, matches: list[Match], allow_list: AllowList) -> Iterator[Leak]:
    """Yields the leaks through a shared source image, one of the near-duplicate `matches`, or a shared group."""
    eval_images = comparison.evaluation.images_by_source
    matches_by_hash = defaultdict(list)
    for match in matches:
        matches_by_hash[match.query_sha256].append(match)
    sources_by_hash = defaultdict(list)
    sources_by_group = defaultdict(list)
    # A source image that is itself in the set comes first: it is a clearer example than an image derived from it.
    for eval_source in sorted(eval_images, key=lambda source: source not in eval_images[source][:1]):
        sources_by_hash[eval_source.sha256].append(eval_source)
        sources_by_group[eval_source.group and normalize_name(eval_source.group)].append(eval_source)

    for source, images in comparison.train.images_by_source.items():
        # A link has a kind of leak, its evidence, and the evaluation sources to which it leads.
        links: list[tuple[LeakKind, str, list[Source]]] = [
            ("shared_parent", "", sources_by_hash.get(source.sha256, []))
        ]
        for match in matches_by_hash.get(source.sha256, []):
            links.append((match.kind, match.evidence, sources_by_hash[match.reference_sha256]))
        if source.group is not None:
            group_sources = sources_by_group.get(normalize_name(source.group), [])
            links.append(("same_group", f"group '{source.group}'", group_sources))
        for image, (link_kind, link_evidence, eval_sources) in product(images, links):
            for eval_source in eval_sources:
                if link_kind == "same_group" and eval_source.sha256 == source.sha256:
                    continue
                eval_image = eval_images[eval_source][0]
                is_identical = link_kind == "shared_parent" and image.sha256 == eval_image.sha256
                kind: LeakKind = "same_bytes" if is_identical else link_kind
                is_allowed_pair = allow_list.match_pair([image, source], [eval_image, eval_source])
                evidence = _describe_evidence(kind, link_evidence, (image, source), (eval_image, eval_source))
                yield Leak(image, source, eval_image, kind, evidence, is_allowed_pair or kind in allow_list.kinds)
                # One leak represents the rest, or a long video in both sets would give a row for every pair of frames.
                if not is_allowed_pair:
                    break


def _find_transitive_leaks(comparison: Comparison, direct_leaks: list[Leak], allow_list: AllowList) -> Iterator[Leak]:
    """Yields the images that leak only by sharing an independent group, as the distant frames of a video do.

    They are allowed if the group has `direct_leaks`, and all of these are allowed.
    """
    train, evaluation, _ = comparison
    eval_images_by_unit = {evaluation.units.get(source.image_id): source for source in evaluation.images_by_source}
    is_unit_allowed: dict[str | None, bool] = {}
    for leak in direct_leaks:
        unit = train.units.get(leak.image.image_id)
        is_unit_allowed[unit] = is_unit_allowed.get(unit, True) and leak.is_allowed
    reported_images = {leak.image for leak in direct_leaks}
    for image in train.images_by_source:
        unit = train.units.get(image.image_id)
        if image in reported_images or not unit or unit not in eval_images_by_unit:
            continue
        eval_image = eval_images_by_unit[unit]
        is_allowed_pair = allow_list.match_pair([image], [eval_image])
        is_allowed = is_allowed_pair or is_unit_allowed.get(unit, False) or "overlap" in allow_list.kinds
        yield Leak(image, image, eval_image, "overlap", TRANSITIVE_EVIDENCE, is_allowed)


def _describe_evidence(
    kind: LeakKind, evidence: str, train_pair: tuple[Source, Source], eval_pair: tuple[Source, Source]
) -> str:
    """Returns the `evidence` cell of a leak. Each pair is an image and its source image."""
    if kind == "same_bytes":
        return "identical files"
    if kind == "shared_parent":
        _, source = train_pair
        description = source.path or f"the original with SHA-256 {source.sha256}"
        return f"both hold pixels of {description}"
    source_paths = [str(source.path) for image, source in (train_pair, eval_pair) if source != image]
    if source_paths:
        return f"{evidence}, through {' and '.join(source_paths)}"
    return evidence


def _find_removable_sources(comparison: Comparison, leaks: list[Leak]) -> set[Source]:
    """Returns the source images of `leaks`, except those that the evaluation set itself needs."""
    train_images = comparison.train.images_by_source
    eval_images = comparison.evaluation.images_by_source
    eval_hashes = {source.sha256 for source, images in eval_images.items() if source in images}
    required_ids = {
        source.image_id
        for source, images in eval_images.items()
        # If a parent has several copies, it is unknown from which of them an image was derived.
        if source in images or (source.sha256 not in eval_hashes and source not in train_images.get(source, []))
    }
    return {leak.source for leak in leaks if leak.source.path and leak.source.image_id not in required_ids}


def _create_row(comparison: Comparison, leak: Leak) -> tuple[object, ...]:
    """Returns the values of `LEAKS_SCHEMA` for `leak`."""
    return (
        leak.image.path,
        leak.eval_image.path,
        leak.kind,
        leak.evidence,
        comparison.train.name,
        comparison.evaluation.name,
        leak.image.sha256,
        leak.eval_image.sha256,
        leak.is_allowed,
        comparison.is_blocking and not leak.is_allowed,
    )
