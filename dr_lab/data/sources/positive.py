"""Which classes mean disease. Never by their counts: in many sets the diseased class is the commonest."""

import re

from dr_lab.data.sources.words import words_of

_HEALTH = re.compile(
    r"normal|normals|healthy|health|well|controls?|benign|negative|neg|no|none|false|absent|unaffected|uninfected"
    r"|(non|not)referable|nofindings?|noapparent.*"
    r"|(no|non|not)(dr|disease|cancer|cancerous|tumou?r|lesion|fractured?|pathology|abnormality)"
)
_FILLERS = frozenset(
    (
        *("image", "images", "case", "cases", "class", "subject", "subjects", "patient", "patients"),
        *("eye", "eyes", "fundus", "retina", "lung", "lungs", "chest", "skin", "tissue", "brain", "cell", "cells"),
    )
)
_NO_RESULT = frozenset(("answer", "label", "data", "consensus", "grade", "result", "diagnosis", "info"))


def _words(name: str) -> list[str]:
    """`0 - No_DR images` is no and dr."""
    return [word for word in words_of(name) if not word.isdigit() and word not in _FILLERS]


def means_health(name: str) -> bool:
    first, *rest = _words(name) or [""]
    if _HEALTH.fullmatch(first + "".join(rest)):
        return True
    return first in ("no", "without") and bool(rest) and not any(_HEALTH.fullmatch(w) or w in _NO_RESULT for w in rest)


def _denies(name: str, others: list[str]) -> bool:
    """`Not Ill` beside `Ill`; `NonDemented` beside `MildDemented` and `ModerateDemented`."""
    denial = re.fullmatch(r"(?:non|not|no|un)(.{2,})", "".join(_words(name)))
    return bool(denial) and all("".join(_words(other)).endswith(denial[1]) for other in others)  # type: ignore[index]


def healthy_classes(keys: dict[str, str], column: str, fallback: tuple[str, ...]) -> list[str]:
    """`keys` has each class's name as it is compared. `fallback` is healthy only where nothing else is."""
    for no, yes in (("0", "1"), ("no", "yes"), ("n", "y"), ("false", "true")):
        if set(keys.values()) == {no, yes}:  # a column called `normal` answers the opposite question
            is_reversed = means_health(column) or _words(column) == ["n"]
            return [name for name, key in keys.items() if key == (yes if is_reversed else no)]
    names = list(keys)
    found = [name for name in names if means_health(name)]
    found = found or [name for name in names if _denies(name, [other for other in names if other != name])]
    return found or [name for name in names if name in fallback or (keys[name] == "n" and len(names) == 2)]
