"""Parses the text of a metadata column as numbers. The entire column determines what `1,200` means."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

from synthtrial.core.errors import UserError

MISSING_VALUE = re.compile(r"[-+]?nan|#?n/?a|n\.a\.|<na>|null|none|nil|missing|unknown|#(div/0|value|num)!|-*|\?", re.I)
QUANTITY = re.compile(
    r"(?P<sign>[-+]?) ?(?P<currency>[$€£¥]?) ?(?P<digits>[0-9][0-9.,]*|[.,][0-9]+)(?P<exponent>[eE][-+]?[0-9]+)?"
    r" ?(?P<unit>(?:[%‰°]|[$€£¥]|[^\W\d_])(?:[%°/ ]|[^\W\d_])*(?:(?<=m)[23])?\.?)?"
)
MINUS_SIGNS = str.maketrans(dict.fromkeys("\u2212\u2010\u2012\u2013\u2014", "-"))
GROUPING_SPACE = re.compile(r"(?<=[0-9])[ '’](?=[0-9]{3}(?![0-9]))")
# By decimal mark. Groups of two digits are the Indian convention, as in 1,20,000.
NOTATIONS = {
    ".": re.compile(r"([0-9]*|[1-9][0-9]{0,2}(,[0-9]{3})+|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3})(\.[0-9]*)?"),
    ",": re.compile(r"([0-9]*|[1-9][0-9]{0,2}(\.[0-9]{3})+)(,[0-9]*)?"),
}
OTHER_MARK = {".": ",", ",": "."}


class Quantity(NamedTuple):
    """A number as it is written in one cell, with its possible values."""

    text: str  # as written
    digits: str  # with their separators, and without the sign, exponent and unit
    unit: str
    values: dict[str, float]  # for each decimal mark under which the text is well formed

    @property
    def is_ambiguous(self) -> bool:
        return len(set(self.values.values())) > 1


def is_missing_value(text: str) -> bool:
    """Returns whether `text` is a spelling of "no value", such as `NaN` or `#N/A`."""
    return bool(MISSING_VALUE.fullmatch(_normalize_text(text)))


def parse_quantity(text: str) -> Quantity | None:
    """Returns the possible values of `text` and its unit, or None if it is not a finite number."""
    match = QUANTITY.fullmatch(GROUPING_SPACE.sub("", _normalize_text(text)))
    if not match:
        return None
    values = {}
    for mark, notation in NOTATIONS.items():
        if notation.fullmatch(match["digits"]):
            mantissa = match["digits"].replace(OTHER_MARK[mark], "").replace(mark, ".")
            values[mark] = float(match["sign"] + mantissa + (match["exponent"] or ""))
    if match["exponent"] and len(values) > 1 and len(match["digits"].strip("0123456789")) == 1:
        mark = match["digits"].strip("0123456789")  # The mantissa of 1.200e3 has no thousands.
        values = {mark: values[mark]}
    if not values or not all(map(math.isfinite, values.values())):
        return None
    unit = (match["currency"] + (match["unit"] or "")).replace(" ", "").rstrip(".")
    return Quantity(text, match["digits"], unit, values)


def parse_numbers(texts: Iterable[str], decimal_mark: str | None = None) -> dict[str, float]:
    """Returns the value of each of `texts` that is a number. `decimal_mark` is that of the ambiguous ones."""
    numbers = {}
    for quantity in filter(None, map(parse_quantity, texts)):
        numbers[quantity.text] = quantity.values.get(decimal_mark or ".", next(iter(quantity.values.values())))
    return numbers


def require_one_unit(column_name: str, quantities: Collection[Quantity]) -> None:
    """Raises a UserError if `quantities` have different units. A zero needs none."""
    examples = {quantity.unit: quantity.text for quantity in quantities if any(quantity.values.values())}
    if len(examples) > 1:
        first, second = list(examples.values())[:2]
        raise UserError(
            f"the column '{column_name}' mixes units, as in '{first:.60}' and '{second:.60}'. Write all of its values "
            "in one unit."
        )


def resolve_decimal_mark(column_name: str, quantities: Collection[Quantity]) -> str | None:
    """Returns the decimal mark of the ambiguous `quantities`, or None if none is ambiguous.

    Raises a UserError that names `column_name` and a value if the other values do not determine the mark.
    """
    ambiguous = [quantity for quantity in quantities if quantity.is_ambiguous]
    if not ambiguous:
        return None
    proven_marks = {mark for quantity in quantities if len(quantity.values) == 1 for mark in quantity.values}
    if len(proven_marks) == 1:
        return proven_marks.pop()
    separators = {quantity.digits[-4] for quantity in ambiguous}
    if not proven_marks and len(separators) == 1:
        mark = _infer_mark_from_integers(separators.pop(), ambiguous, quantities)
        if mark:
            return mark
    example = ambiguous[0]
    decimal, integer = sorted(example.values.values(), key=abs)
    raise UserError(
        f"the value '{example.text:.60}' of the column '{column_name}' may mean {integer:g} or {decimal:g}, and the "
        "other values do not determine which. Write the column without thousands separators, and decimals with a "
        f"point and not exactly three digits after it: {integer:g} or {decimal:.4f}."
    )


def _infer_mark_from_integers(separator: str, ambiguous: list[Quantity], quantities: Iterable[Quantity]) -> str | None:
    """Infers the decimal mark of a column in which `separator` is always followed by three digits."""
    max_integer = max((abs(quantity.values["."]) for quantity in quantities if quantity.digits.isdigit()), default=0)
    min_decimal = min(abs(quantity.values[separator]) for quantity in ambiguous)
    if max_integer <= 10 * min_decimal:
        # 1.333 beside 1 and 2, or an entire column of `%.3f`, is the notation of every programming language.
        return "." if separator == "." else None
    # A format that pads 1.2 to 1,200 would have padded 800 to 800,000.
    is_padded = any(quantity.digits.endswith("0") for quantity in ambiguous)
    return OTHER_MARK[separator] if is_padded and max_integer >= 100 else None


def _normalize_text(text: str) -> str:
    """Maps no-break spaces, full-width digits and typographic minus signs to ASCII."""
    return unicodedata.normalize("NFKC", text).translate(MINUS_SIGNS).strip()
