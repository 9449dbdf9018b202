"""Infers how a study uses each dataset, as far as that changes how the dataset is built."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from synthtrial.study.operation import Operation
from synthtrial.study.reading import Relabel
from synthtrial.study.references import DatasetReference
from synthtrial.study.selections import Merge, Sample, Template
from synthtrial.study.splitting import Fold, Split
from synthtrial.study.validation import get_build_order

# The near-duplicate search in a dataset covers only copies, also the pairs that labels suggest, or all pairs.
SearchDepth = Literal["copies", "quick", "thorough"]
PASS_THROUGH_OPERATIONS = (Split, Fold, Merge, Sample, Relabel)  # These create no images.


class Purpose(NamedTuple):
    """Holds the requirements that a study's use of a dataset puts on building it."""

    needs_labels: bool = False  # False for backgrounds, and for images that are still to be labeled
    depth: SearchDepth = "quick"
    shows_pixels: bool = True  # False if its objects are only cut out, so that transparency is harmless


def infer_purposes(
    datasets: Mapping[str, Operation],
    eval_sets: Sequence[DatasetReference],
    training_sets: Sequence[DatasetReference],
    supervised_sets: Sequence[DatasetReference],
) -> dict[str, Purpose]:
    """Returns the purpose of each of `datasets`, in build order.

    Runs use `eval_sets` and `training_sets`, and the audit compares the labels of `supervised_sets`.
    """
    run_inputs = {reference.dataset for reference in [*eval_sets, *training_sets]}
    consumers: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for name, spec in datasets.items():
        for field, source in spec.get_references():
            consumers[source.dataset].append((name, field))
    isolated_names = [name for name, spec in datasets.items() if not consumers[name] and not spec.get_references()]
    labeled_names = find_image_sources(
        datasets, [*eval_sets, *training_sets, *supervised_sets, *isolated_names], (Relabel, Template)
    )
    split_names = [name for name, spec in datasets.items() if isinstance(spec, Split)]
    thorough_names = find_image_sources(datasets, [*eval_sets, *split_names], (Relabel, Merge))

    def get_search_depth(name: str) -> SearchDepth:
        sources = [datasets[source_name] for source_name in find_image_sources(datasets, [name])]
        if any("lookalikes" in getattr(source, "accept", ()) for source in sources):
            return "copies"
        return "thorough" if name in thorough_names else "quick"

    def is_only_cut_out(name: str) -> bool:
        if name in run_inputs or not consumers[name]:
            return False
        return all(
            field == "replace_background"
            or (isinstance(datasets[consumer], PASS_THROUGH_OPERATIONS) and is_only_cut_out(consumer))
            for consumer, field in consumers[name]
        )

    return {
        name: Purpose(name in labeled_names, get_search_depth(name), not is_only_cut_out(name))
        for name in get_build_order(datasets)
    }


def find_image_sources(
    datasets: Mapping[str, Operation], references: Iterable[str], stop_types: tuple[type, ...] = ()
) -> list[str]:
    """Returns the names of the `datasets` in `references`, and of those that they take their images from.

    The search does not continue past an operation of one of the `stop_types`.
    """
    return find_dependencies(
        datasets, references, lambda spec, field: field == spec.get_key() and not isinstance(spec, stop_types)
    )


def find_dependencies(
    datasets: Mapping[str, Operation],
    references: Iterable[str],
    should_follow: Callable[[Operation, str], bool] = lambda spec, field: True,
) -> list[str]:
    """Returns the names of the `datasets` in `references` and of their transitive dependencies, breadth first.

    `should_follow` takes an operation and the name of a field, and returns whether to follow its references.
    """
    names: list[str] = list(dict.fromkeys(DatasetReference(reference).dataset for reference in references))
    # The list is also the queue of the search, so it grows during the loop.
    for name in names:
        spec = datasets[name]
        for field, source in spec.get_references():
            if should_follow(spec, field) and source.dataset not in names:
                names.append(source.dataset)
    return names
