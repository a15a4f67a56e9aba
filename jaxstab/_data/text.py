"""Text that would be misread as labels: numbers, dates, and one label in two spellings."""

import collections
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxstab._core.pytree import Array
from jaxstab._core.wording import RowsError

_NUMBER = r"[-+−<>($€£¥ ]*[.,]?\d[\d.,'’ ]*(e[-+]?\d+)?[-)%$€£¥ ]*"
_DAY = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[-. ]+[a-z]{3,9}[-., ]+\d{2,4}|[a-z]{3,9}\.? \d\d?, \d{4}"
_DATE = rf"({_DAY}|\d{{4}}-\d\d)([ t]\d\d?:.*)?"
_UNIT = r"([a-z°μ/]{1,5}\d?)?"
# A few labels such as "1st" or "10 mg" are categories. More are measurements with a unit.
_MOST_LEVELS = 10
_REMEDIES = {
    "dates": "Turn it into numbers, such as days since a start, or drop it.",
    "numbers": "Convert it, or tell the file's reader its marks for gaps, decimals and thousands.",
}
_IF_HEADER = "If that row is a header, skip the title above it: skiprows= in pandas, skip_rows= in polars."


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def refuse_numbers_as_text(values: Array, where: str, opt_in: str = "") -> None:
    """Raise if most of a column's rows, or of its distinct values, read as numbers or as dates."""
    counts = collections.Counter(str(value) for value in values.tolist() if value is not None)
    number = _NUMBER + _UNIT if len(counts) > _MOST_LEVELS else _NUMBER
    for what, pattern in (("dates", _DATE), ("numbers", number)):
        odd = [text for text in counts if not re.fullmatch(pattern, _folded(text))]
        if 2 * len(odd) >= len(counts) and 2 * sum(counts[text] for text in odd) >= counts.total():
            continue
        remedy = _REMEDIES[what]
        if odd and odd[0] == next(iter(counts)):
            remedy = f"{_IF_HEADER} Otherwise: {remedy}"
        example = (odd or [text for text in counts if re.search(r"[^-\d.]", text)] or list(counts))[0]
        found = f"{where} holds text, such as {example!r} in {{rows}}, though most of it reads as {what}."
        raise RowsError(f"{found} {remedy} {opt_in}".strip(), np.flatnonzero(values.astype(str) == example))


def refuse_respelled(values: Array, where: str, opt_in: str, known: Iterable[Any] = ()) -> None:
    """Raise for a label that differs from a commoner or a `known` one only in case, spaces or a last dot."""
    known = dict.fromkeys(label for label in known if isinstance(label, str))
    spellings = {_folded(label): label for label in known}
    for label, _ in collections.Counter(values.tolist()).most_common():
        if not isinstance(label, str) or label in known:
            continue
        if (other := spellings.setdefault(_folded(label), label)) != label:
            raise RowsError(
                f"{where} holds {label!r} in {{rows}}, which looks like {other!r} spelled another way. "
                f"Give them one spelling. If they do differ, {opt_in}.",
                np.flatnonzero(values == label),
            )
