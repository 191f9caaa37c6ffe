"""A run folder while it is being trained in: its weights, its cells, and its locks and logs."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dr_lab.base.checksums import Checksum, record_or_none, write_record
from dr_lab.base.errors import DrLabError
from dr_lab.base.inventory import RUN_INVENTORY, is_run_folder
from dr_lab.run_folder.records import CellRecord, Failure, LaunchedCell, WeightsRecord

EARLIER = "earlier"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def check_is_ours(self) -> None:
        """A run writes names such as config.yaml and figures/, which a folder of the user's may have too."""
        if self.path.is_file() or (any(self.path.glob("[!.]*")) and not is_run_folder(self.path)):
            raise DrLabError(f"output: {self.path} holds other files. Name a new or empty folder.")
        if self._weights_folder.parent != self.path:
            raise DrLabError(
                f"output: {self.path} holds an earlier run's results, which stay as they are. Name another."
            )

    def work(self, *parts: str) -> Path:
        """Locks, checkpoints and logs: nothing here is a result."""
        if not (self.path / "work").is_dir():  # the mark comes first, so that a second launch takes it for a run
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / RUN_INVENTORY).touch()
        path = self.path.joinpath("work", *parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def checksums(self, paths: Iterable[Path]) -> dict[str, Checksum]:
        return {path.relative_to(self.path).as_posix(): Checksum.of(path) for path in paths}

    def _first_damaged(self, files: dict[str, Checksum]) -> Path | None:
        return next((self.path / name for name, known in files.items() if not known.matches(self.path / name)), None)

    def weights(self, key: str) -> Path:
        return self._weights_folder / f"{key}.safetensors"

    @cached_property
    def _weights_folder(self) -> Path:
        above = self.path.resolve().parent
        is_earlier = above.name == EARLIER and (above.parent / "weights").is_dir()
        return (above.parent if is_earlier and not (self.path / "weights").is_dir() else self.path) / "weights"

    def weights_record(self, key: str) -> WeightsRecord | None:
        """None unless the weights are there, and whole."""
        record = record_or_none(self.weights(key).with_suffix(".json"), WeightsRecord)
        return record if record and not self._first_damaged(record.files) else None

    def finish_weights(self, key: str, record: WeightsRecord) -> None:
        write_record(self.weights(key).with_suffix(".json"), record)

    def cell(self, key: str) -> Path:
        return self.path / "cells" / key

    def cell_record(self, key: str) -> CellRecord | None:
        return record_or_none(self.cell(key) / "cell.json", CellRecord)

    def damaged_file_of_cell(self, key: str) -> Path | None:
        record = self.cell_record(key)
        return self._first_damaged(record.files) if record else self.cell(key) / "cell.json"

    def is_done(self, key: str) -> bool:
        return not self.damaged_file_of_cell(key)

    def launched_cells(self) -> list[LaunchedCell] | None:
        return record_or_none(self.path / "work" / "plan.json", list[LaunchedCell])

    def failure(self, key: str) -> Failure | None:
        return record_or_none(self.work("failures", key), Failure)

    def fail(self, key: str, cause: str, log: Path) -> None:
        write_record(self.work("failures", key), Failure(cause=cause, log=str(log)))

    def forget_failures(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.work("failures", key).unlink(missing_ok=True)
