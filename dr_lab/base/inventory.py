"""The list of the files that dr-lab wrote in a folder. It deletes or replaces no others."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from dr_lab.base.checksums import Checksum, record_or_none, write_record
from dr_lab.base.console import say
from dr_lab.base.files import atomic

RUN_INVENTORY = "dr-lab-files.json"  # which also marks a folder as a run folder
INVENTORY_SUFFIX = ".dr-lab.json"  # of the inventory beside a cache entry or a table of predictions


class Inventory:
    """Names are relative to the inventory's own folder. A damaged inventory lists nothing."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.parent
        self.files = record_or_none(path, dict[str, Checksum]) or {}

    def save(self) -> None:
        write_record(self.path, self.files)

    def add(self, names: Iterable[str]) -> None:
        self.files |= {name: Checksum.of(self.folder / name) for name in names}

    def is_intact(self, name: str) -> bool:
        return name in self.files and self.files[name].matches(self.folder / name)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A file to write. One that is in its way, and is not as dr-lab left it, is kept under another name."""
        path = self.folder / name
        with atomic(path) as partial:
            yield partial
            if path.exists() and not self.is_intact(name) and not Checksum.of(partial).matches(path):
                names = (path.with_stem(f"{path.stem}.kept{number}") for number in itertools.count(1))
                kept = path.rename(next(other for other in names if not other.exists()))
                say(f"{path} may hold changes of yours, so it is kept as {kept.name}.")
        self.add([name])
        self.save()

    def write_text(self, name: str, text: str) -> None:
        with self.writing(name) as path:
            path.write_bytes(text.encode())

    def remove(self, names: Iterable[str]) -> None:
        """A file that was edited has become the user's, and stays."""
        for name in list(names):
            if self.is_intact(name):
                (self.folder / name).unlink()
            del self.files[name]
        self.save()


def is_run_folder(folder: Path) -> bool:
    """By its inventory or, in format 1, by what a file holds: other tools have a run.json too."""
    signs = {
        "run.json": rb'"data_fingerprint": "\w{32}",\s*"packages": {[^}]*"dr-lab"',
        "work/plan.json": rb'"variant": ?"[^"]*",\s*"backbone": ?"[^"]*",\s*"strategy"',
        "audit/left_out.csv": rb"^set,image,reason",
    }
    return (folder / RUN_INVENTORY).is_file() or any(
        (folder / name).is_file() and re.search(sign, (folder / name).read_bytes()) for name, sign in signs.items()
    )
