"""Gives one key to the ways in which a patient's id gets written."""

import re
from decimal import Decimal

from dr_lab.data.sources.table_files import normal

# Also a spreadsheet's errors, a cell with no letter or digit, and the usual codes for a missing number.
_NO_ID = re.compile(
    r"n\W?a\W?|<na>|nan|nat|null|none|nil|unk|unknown|missing|not (available|known|given|recorded)|\\n"
    r"|#(n/a|\w+(/0)?[!?])|[\W_]*|-(1|9+)(\.0)?"
)
_NUMBER = re.compile(r"\+?\d{1,30}([.,]0+|[.,]\d+e\+?\d{1,2})?")
_THOUSANDS = re.compile(r"(?!\d+\.000$)[1-9]\d{0,2}([,. ])\d{3}(\1\d{3})*")
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?e\+(1[1-9]|[2-9]\d)")


def patient_key(text: str) -> str:
    """`17`, `17.0` and `0017` are one patient, as are `P17` and `p17 `. Empty where the cell names nobody."""
    key = normal(text)
    if _THOUSANDS.fullmatch(key):
        key = re.sub(r"\D", "", key)
    if _NUMBER.fullmatch(key):
        number = Decimal(key.replace(",", "."))
        return str(int(number)) if number == int(number) else key
    return "" if _NO_ID.fullmatch(key) else key


def is_rounded(text: str) -> bool:
    """A spreadsheet saves an id of twelve digits or more as `1.23457E+11`, which many patients then share."""
    return _ROUNDED.fullmatch(normal(text)) is not None
