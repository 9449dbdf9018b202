"""Maps the labels in annotation files to the classes of a study."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from synthtrial.core.class_matching import casefold_class_name, find_case_sensitive_keys, get_class_key
from synthtrial.datasets.io.image_annotations import ANY_CLASS, UNNAMED_PREFIX, ImageAnnotations

WILDCARD = "*"


class ClassMapper:
    """Applies `class_map` to labels, and returns the spelling of `classes`. With `classes=None`, any name is valid."""

    def __init__(
        self, class_map: Mapping[str, str | None], classes: Sequence[str] | None, records: Iterable[ImageAnnotations]
    ) -> None:
        self.classes = classes
        self.case_sensitive_keys = _find_declared_keys(records) | _find_mapped_keys(class_map)
        self.case_sensitive_keys |= find_case_sensitive_keys(classes or ())
        self.get_key = cache(self._get_key)
        self.class_map = {self.get_key(name): target for name, target in class_map.items()}
        self.spellings = {self.get_key(name): name for name in classes or ()}

    def _get_key(self, label: str) -> str:
        return get_class_key(label.removeprefix(UNNAMED_PREFIX), self.case_sensitive_keys)

    def is_listed(self, label: str) -> bool:
        """Returns whether `class_map` has a key for `label` itself."""
        return self.get_key(label) in self.class_map

    def is_unnamed(self, label: str) -> bool:
        """Returns whether `label` has no name, neither in its file nor through `class_map`."""
        if self.is_listed(label):
            return False
        if not label:  # A blank cell may stand for any class, so `'*': null` must not drop its box.
            return self.class_map.get(WILDCARD) is None
        return label.startswith(UNNAMED_PREFIX) and WILDCARD not in self.class_map

    def apply_class_map(self, label: str) -> str | None:
        """Returns the name that `class_map` gives to `label`, or None if it drops the class."""
        return self.class_map.get(self.get_key(label), self.class_map.get(WILDCARD, label))

    def get_class(self, label: str) -> str | None:
        """Returns the class for `label`, or None if it is dropped, unnamed or not in `classes`."""
        if label == ANY_CLASS:
            return label
        name = self.apply_class_map(label)
        if name is None or self.is_unnamed(label):
            return None
        if self.classes is None:
            return self.spellings.setdefault(self.get_key(name), name)
        return self.spellings.get(self.get_key(name))


def _find_declared_keys(records: Iterable[ImageAnnotations]) -> set[str]:
    """Returns the casefolded names that the annotation files distinguish by letter case."""
    class_lists: dict[int, Iterable[str]] = {}  # by object id, because many records share one list
    letters = set()
    for record in records:
        class_lists[id(record.class_list)] = record.class_list
        if record.categories:
            class_lists[id(record.categories)] = record.categories.values()
        letters |= {shape.label for shape in record.shapes if len(shape.label) == 1}
    # Formats without a class list: `K` and `k` are chess pieces or characters, not two spellings of one word.
    return set().union(*map(find_case_sensitive_keys, [letters, *class_lists.values()]))


def _find_mapped_keys(class_map: Mapping[str, str | None]) -> set[str]:
    """Returns the casefolded names that `class_map` distinguishes by letter case, as keys or as targets."""
    keys = find_case_sensitive_keys(filter(None, class_map.values()))
    first_targets: dict[str, str | None] = {}
    for name, target in class_map.items():
        key = casefold_class_name(name)
        if first_targets.setdefault(key, target) != target:
            keys.add(key)
    return keys
