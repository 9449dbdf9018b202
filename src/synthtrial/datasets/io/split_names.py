"""The vocabulary of split names, and the role of each split."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Literal

Role = Literal["train", "validation", "test"]

# The spellings of one family name the same split.
FAMILIES = {
    "train": "train(?:val|ing|ings|s)?|trn|entrenamiento|entrainement|apprentissage|treino|treinamento|训练集?",
    "val": "(?:mini)?val(?:s|ids?|idate|idations?|idating|idacion|idacao|idierung)?|验证集?",
    "test": "(?:mini)?test(?:s|ing|dev|e)?|tst|pruebas?|测试集?",
    "dev": "dev(?:el|elopment)?",
    "eval": "eval(?:s|uate|uation)?",
    "holdout": "(?:hold|held)outs?|unseen",
}
AFFIX = "(?:data)?sets?|data|splits?|lists?|files?|images?|imgs?|photos?|pics?|labels?|annotations?"
FAMILY_GROUPS = "|".join(f"(?P<{family}>{spellings})" for family, spellings in FAMILIES.items())
SPLIT_TOKEN = re.compile(rf"(?:{AFFIX})?(?P<word>(?:{FAMILY_GROUPS})\d*)(?:{AFFIX})?\d*")
EMBEDDED_WORD = re.compile("train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?")
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=[0-9])(?=[a-z])")


@lru_cache(maxsize=4096)
def tokenize_name(name: str) -> tuple[str, ...]:
    """Returns the lower-case words of `name`, without accents: `HeldOut_Images` gives `heldout` and `images`."""
    letters = unicodedata.normalize("NFKD", name)
    unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    separated = CAMEL_CASE_BOUNDARY.sub(" ", unaccented).casefold()
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(hold|held)[\W_]out", r"\1out", separated)))


def get_split_family(split: str) -> str | None:
    """Returns the key of `FAMILIES` that `split` begins with, as `val` for `valid2017_night`."""
    tokens = tokenize_name(split)
    match = SPLIT_TOKEN.fullmatch(tokens[0]) if tokens else None
    return next(family for family in FAMILIES if match[family]) if match else None


def get_split_roles(splits: Collection[str]) -> dict[str, Role]:
    """Returns the role of each of `splits`. A name outside the vocabulary is for training."""
    families = {split: get_split_family(split) for split in splits}
    present = set(families.values())
    roles: dict[str | None, Role] = {"val": "validation", "dev": "validation", "test": "test", "holdout": "test"}
    # `eval` takes the role that is vacant, so that it is compared with both other splits.
    roles["eval"] = "test" if present & {"val", "dev"} else "validation"
    if not present & {"val", "dev", "eval"} and "test" in present:
        roles["holdout"] = "validation"
    return {split: roles.get(family, "train") for split, family in families.items()}


@lru_cache(maxsize=4096)
def parse_exact_split(name: str) -> str | None:
    """Returns the split if `name` is one split word and nothing else but affixes, as `holdout` and `EvalSet` are."""
    tokens = [token for token in tokenize_name(name) if not re.fullmatch(AFFIX, token)]
    match = SPLIT_TOKEN.fullmatch(tokens[0]) if len(tokens) == 1 else None
    return match["word"] if match else None


@lru_cache(maxsize=4096)
def parse_possible_split(name: str) -> str | None:
    """Returns the split that a word anywhere in `name` suggests. Only sibling names can confirm it."""
    tokens = [token for token in tokenize_name(name) if not re.fullmatch(AFFIX, token)]
    matches = [(index, match) for index, token in enumerate(tokens) if (match := SPLIT_TOKEN.fullmatch(token))]
    if not matches:
        return None
    index, match = matches[0]
    return "_".join([match["word"], *tokens[1:]]) if index == 0 else match["word"]


def find_contrasting_splits(names: Iterable[str]) -> dict[str, str]:
    """Returns the split of each of the sibling `names` that has one, or nothing unless two families are among them.

    `trainA` beside `testA` is a split, and beside only `trainB` a domain. `trains` beside `cars` is a class.
    """
    splits = {}
    by_template: dict[str, dict[str, str]] = {}
    for name in names:
        if split := parse_possible_split(name):
            splits[name] = split
        elif match := EMBEDDED_WORD.search(name.lower()):  # `wastetrain` and `wastetest`, but not `contest` alone
            template = EMBEDDED_WORD.sub("/", name.lower(), count=1)
            by_template.setdefault(template, {})[name] = match[0]
    for candidates in by_template.values():
        if has_several_families(candidates.values()):
            splits |= candidates
    return splits if has_several_families(splits.values()) else {}


def has_several_families(splits: Iterable[str]) -> bool:
    """Returns whether `splits` belong to more than one of `FAMILIES`."""
    return len({get_split_family(split) for split in set(splits)}) > 1
