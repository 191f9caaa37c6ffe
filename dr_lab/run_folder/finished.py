"""A run folder's results. Each file is checked as it is read, and none is replaced unless dr-lab wrote it."""

import contextlib
import io
import itertools
import json
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from dr_lab.base.console import say
from dr_lab.base.csvs import read_csv, write_csv
from dr_lab.base.errors import DamagedFileError, DrLabError
from dr_lab.base.inventory import RUN_INVENTORY, Inventory, is_run_folder
from dr_lab.base.keys import digest, file_digest
from dr_lab.base.locks import file_lock
from dr_lab.config.experiment import Experiment
from dr_lab.config.yaml_files import dump_experiment
from dr_lab.run_folder import format_1
from dr_lab.run_folder.folder import EARLIER, RunFolder
from dr_lab.run_folder.records import FORMAT, RunRecord, SavedModel

SCORED_TABLE = "predictions.csv"
VALIDATION_TABLE = "validation_predictions.parquet"
TRAINING_TABLE = "training_predictions.parquet"
PREDICTION_TABLES = (SCORED_TABLE, VALIDATION_TABLE, TRAINING_TABLE)
TRAINED_FILES = "training_files.parquet"
REPORTED_FILES = ("summary.csv", "verdicts.csv", "backbones.csv", "subgroups.csv", "report.html")
EXPLAINED_FILES = ("errors.html", "errors.csv", "label_candidates.csv")  # which users may edit
RESULT_FILES = (
    *PREDICTION_TABLES,
    *REPORTED_FILES,
    TRAINED_FILES,
    *("cells.csv", "history.csv", "config.yaml", "run.json", "models.json"),
    *(f"audit/{name}.csv" for name in ("duplicates", "doubtful", "left_out")),
)
REPORT_FOLDERS = ("tables/", "figures/", "paper/")


class FinishedRun(RunFolder):
    """It remembers what it has read, so make a new one to see what another process has written."""

    @classmethod
    @contextlib.contextmanager
    def locked(cls, path: Path) -> Iterator["FinishedRun"]:
        """For writing results."""
        with file_lock(RunFolder(path).work("locks", "report")):
            yield cls(path)

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.path / RUN_INVENTORY)

    @cached_property
    def _format(self) -> int | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return int(json.loads((self.path / "run.json").read_bytes())["format"])
        return None

    def _usual_files(self) -> list[str]:
        """Where no inventory lists them, as in format 1, results are known by their names."""
        names = list(RESULT_FILES)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            names += format_1.report_files(self.path)
        return [name for name in names if (self.path / name).is_file()]

    @property
    def result_files(self) -> list[str]:
        return [name for name in self.inventory.files if name in RESULT_FILES or name.startswith(REPORT_FOLDERS)]

    def read(self, name: str) -> bytes:
        if self.path.is_file():
            raise DrLabError(f"{self.path} is a file. Give the run folder, such as runs/demo.")
        path, files = self.path / name, self.inventory.files
        if self._format and self._format > FORMAT:
            raise DrLabError(f"{self.path} was written by a newer dr-lab (format {self._format}). Upgrade.")
        if "run.json" not in files and not (self._format == 1 and is_run_folder(self.path)):
            if not (self.path / "run.json").is_file():
                raise DrLabError(
                    f"{self.path} has no run.json, so it is no finished run. `dr-lab run` makes or finishes one."
                )
            raise DamagedFileError(self.inventory.path if self._format else self.path / "run.json")
        if path.is_file():
            content = path.read_bytes()
            is_intact = digest(content) == files[name].digest if name in files else self._format == 1
            if is_intact:
                return content
        elif name not in ("run.json", *files) and self._format != 1 and self.record.adaptation:
            raise DrLabError(
                f"{self.path} holds an adapted model, which predict, export and report open. Give the original run."
            )
        raise self.damaged(name)

    def damaged(self, name: str) -> DamagedFileError:
        if name in REPORTED_FILES:
            return DamagedFileError(self.path / name, "`dr-lab report` makes it again.")
        return DamagedFileError(self.path / name)

    @contextlib.contextmanager
    def _parsing(self, name: str) -> Iterator[bytes]:
        """Format 1 has no checksums, so its damage shows only here."""
        try:
            yield self.read(name)
        except (ValueError, KeyError, OSError):
            raise self.damaged(name) from None

    @cached_property
    def record(self) -> RunRecord:
        with self._parsing("run.json") as content:
            if self._format == 1:
                self.read("config.yaml")  # only to name it if it is missing or damaged
                return format_1.migrated(json.loads(content), self.path / "config.yaml")
            return RunRecord.model_validate_json(content)

    @property
    def experiment(self) -> Experiment:
        return self.record.experiment

    @cached_property
    def models(self) -> list[SavedModel]:
        with self._parsing("models.json") as content:
            content = format_1.migrated_models(content) if self._format == 1 else content
            return TypeAdapter(list[SavedModel]).validate_json(content)

    def table(self, name: str) -> pd.DataFrame:
        with self._parsing(name) as content:
            if name.endswith(".parquet"):
                return pd.read_parquet(io.BytesIO(content))
            if not content.endswith(b"\n"):
                raise self.damaged(name)
            return read_csv(content)

    def check_tables(self) -> None:
        if self.record.format == 1 and (name := format_1.cut_table(self.record, self.models, self.table)):
            raise self.damaged(name)

    def checked_weights(self, key: str) -> Path:
        path = self.weights(key)
        fix = "Restore it from a copy of the whole run folder, or run the experiment again."
        try:
            safe_open(path, "numpy")
        except (SafetensorError, OSError):
            raise DamagedFileError(path, fix) from None
        is_damaged = (
            format_1.ends_in_zeros(path) if self._format == 1 else file_digest(path) != self.record.weights[key]
        )
        if is_damaged:
            raise DamagedFileError(path, fix)
        return path

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        with self.inventory.writing(name) as path:
            if name.endswith(".parquet"):
                table.to_parquet(path, index=False)
            else:
                write_csv(path, table)

    def set_results_aside(self) -> None:
        """Results that are about to be replaced become a run folder of their own, which shares this one's weights."""
        inventory = self.inventory
        names = self.result_files + [name for name in EXPLAINED_FILES if name in inventory.files]
        if "run.json" not in inventory.files and any(
            (self.path / name).exists() for name in ("run.json", "models.json")
        ):
            names = list(dict.fromkeys([*names, *self._usual_files()]))
        present = [name for name in names if (self.path / name).exists()]
        if all(name.startswith("audit/") for name in present):  # `inspect` alone has been here
            return
        config = None
        if "config.yaml" in inventory.files and not inventory.is_intact("config.yaml"):
            with contextlib.suppress(DrLabError):  # an edited copy describes the next run, not these results
                config = dump_experiment(self.experiment)
                present = [name for name in present if name != "config.yaml"]
        written = max((self.path / name).stat().st_mtime for name in present)
        date = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(written))
        dates = itertools.chain([date], (f"{date}_{number}" for number in itertools.count(1)))
        kept = Inventory(
            next(path for one in dates if not (path := self.path / EARLIER / one).exists()) / RUN_INVENTORY
        )
        kept.files = {name: inventory.files.pop(name) for name in names if name in inventory.files}
        kept.save()
        for name in present:
            (kept.folder / name).parent.mkdir(exist_ok=True)
            (self.path / name).rename(kept.folder / name)
        if config:
            kept.write_text("config.yaml", config)
        inventory.save()
        say(f"The results that were here are now in {kept.folder}")
