"""Patient ids, as people and spreadsheets write them."""

import re
from decimal import Decimal

from dr_lab.data.sources.tables import normal

_NO_ID = frozenset(
    ("", "-", "--", ".", "?", "-1", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "unknown", "missing")
)
_NUMBER = re.compile(r"\+?\d{1,30}([.,]0+|[.,]\d+e\+?\d{1,2})?")
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?e\+(1[1-9]|[2-9]\d)")


def patient_key(text: str) -> str:
    """`17`, `17.0` and `0017` are one patient, as are `P17` and `p17 `. Empty where the cell names nobody."""
    key = normal(text)
    if _NUMBER.fullmatch(key) and not re.fullmatch(r"\d+,000", key):
        number = Decimal(key.replace(",", "."))
        return str(int(number)) if number == int(number) else key
    return "" if key in _NO_ID or key.removesuffix(".0") in _NO_ID else key


def is_rounded(text: str) -> bool:
    """A spreadsheet saves an id of twelve digits or more as `1.23457E+11`, which many patients then share."""
    return _ROUNDED.fullmatch(normal(text)) is not None
