"""What the words in the name of a folder, file or column say."""

import re
from pathlib import PurePath

ROLES = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}


def words_of(name: str) -> list[str]:
    """`trainLabels_v2` is train, labels, v and 2."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def role_of(path: str | PurePath) -> str:
    """Train, val or test, from the last name in the path that says one of them. Else empty."""
    for name in reversed(PurePath(path).parts):
        if roles := {ROLES[word] for word in words_of(name) if word in ROLES}:
            return roles.pop() if len(roles) == 1 else ""
    return ""
