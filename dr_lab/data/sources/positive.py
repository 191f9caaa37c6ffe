"""Which classes mean disease. Never by their counts: in many sets the diseased class is the commonest."""

import re
from itertools import dropwhile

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
_DENIALS = frozenset(("no", "non", "not", "without"))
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
    """`CT_NonCOVID` beside `CT_COVID`; `Non Demented` beside `Mild Dementia` and `Moderate Dementia`."""
    words = dropwhile(lambda word: all(_words(other)[:1] == [word] for other in others), _words(name))
    if not (denial := re.fullmatch(r"(?:non|not|no|un)(.{2,})", "".join(words))):
        return False
    return all(re.search(f"{re.escape(denial[1][:5])}.{{0,{len(denial[1][5:])}}}$", "".join(_words(x))) for x in others)


def _hints_at_health(name: str) -> bool:
    """As `benign without callback` does, and `not normal` does not."""
    words = _words(name)
    is_denied = [before in _DENIALS for before in ("", *words)]
    return any(
        word in ("normal", "healthy", "benign") and not denied for word, denied in zip(words, is_denied, strict=False)
    )


def healthy_classes(keys: dict[str, str], column: str, fallback: tuple[str, ...]) -> list[str]:
    """Empty where it is in doubt. `keys` has each class's name as it is compared.

    `fallback` is healthy only where nothing else is.
    """
    for no, yes in (("0", "1"), ("no", "yes"), ("n", "y"), ("false", "true")):
        if set(keys.values()) == {no, yes}:
            question = [word for word in _words(column) if word not in ("is", "has", "label", "flag")]
            if _HEALTH.fullmatch("".join(question)) or question == ["n"]:  # as a column called `is_normal`
                return [name for name, key in keys.items() if key == yes]
            if _hints_at_health(column) or not _DENIALS.isdisjoint(question[:1]):
                return []
            return [name for name, key in keys.items() if key == no]
    names = list(keys)
    # Beside `normal`, a class such as `no covid pneumonia` is another disease.
    found = [name for name in names if _HEALTH.fullmatch("".join(_words(name)))] or list(filter(means_health, names))
    found = found or [name for name in names if _denies(name, [other for other in names if other != name])]
    others = [name for name in names if name not in found]
    if any(map(_hints_at_health, others)) or {"no", "yes"} < set(keys.values()):
        return []
    return found or [name for name in names if name in fallback or (keys[name] == "n" and len(names) == 2)]
