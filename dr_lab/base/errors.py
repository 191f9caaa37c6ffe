"""Errors that are the user's to fix. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class DrLabError(Exception):
    """A message that names the cause and the fix."""


class DamagedFileError(DrLabError):
    """One of dr-lab's files is not as dr-lab wrote it."""

    def __init__(self, path: Path, fix: str = "Restore it from a copy, or run the experiment again.") -> None:
        super().__init__(path, fix)
        self.path, self.fix = path, fix

    def __str__(self) -> str:
        return f"{self.path} is {'damaged or was edited' if self.path.exists() else 'missing'}. {self.fix}"


class ListedError(DrLabError):
    """Several kinds of fault at once, each with every row that has it."""

    def __init__(self, faults: dict[str, list[str]]) -> None:
        super().__init__(faults)
        self.faults = faults

    def text(self, rows_each: int | None = None) -> str:
        lines = []
        for heading, rows in self.faults.items():
            shown = rows[:rows_each]
            lines += [f"{heading} ({len(rows)})", *(f"  {row}" for row in shown)]
            if len(shown) < len(rows):
                lines.append(f"  ... and {len(rows) - len(shown)} more")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.text()


class Faults:
    """Collects faults, so that one message can list them all."""

    def __init__(self) -> None:
        self._found: dict[str, list[str]] = {}

    def add(self, heading: str, row: str) -> None:
        self._found.setdefault(heading, []).append(row)

    def raise_if_any(self) -> None:
        if self._found:
            raise ListedError(self._found)


def nearest(word: str, known: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    return next((by_lower_case[near] for near in difflib.get_close_matches(word.lower(), by_lower_case, n=1)), None)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The nearest known word, or all of them when none is near."""
    names = list(dict.fromkeys(known))
    if near := nearest(word, names):
        return f"Did you mean '{near}'?"
    return f"Choose from: {', '.join(names[:40])}{', ...' if len(names) > 40 else ''}."
