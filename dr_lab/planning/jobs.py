"""A job: one strategy to fit on given rows. It holds no held-out row, so nothing that fits it can see one."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from dr_lab.base.classes import Classes
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import seed_of
from dr_lab.data.sampler import Draw, Sampler
from dr_lab.models.schedule import Schedule
from dr_lab.strategies import Ensemble, Mixing, Rows, Strategy


@dataclass(frozen=True)
class Job:
    strategy: Strategy
    train: np.ndarray  # rows of the data set
    rows: Rows  # their labels and groups
    validation: np.ndarray
    validation_labels: np.ndarray  # -1 for the monitor set
    seed: int
    cell_rows: int  # the training rows of the whole cell, which set its budget
    share: float = 1.0  # of that budget
    is_stage: bool = False  # of a cascade, with classes of its own

    @property
    def classes(self) -> Classes:
        return self.rows.classes

    @cached_property
    def members(self) -> list["Job"]:
        """An ensemble's jobs. The strategy's other parts go into each."""
        if not (ensemble := self.strategy.one(Ensemble)):
            return []
        members = ensemble.members(self.classes)
        sizes = [(member.relabel[self.rows.labels] >= 0).sum() for member in members]
        jobs = []
        for number, member in enumerate(members):
            is_stage = member.classes != self.classes
            relabel = np.append(member.relabel, -1)
            labels, validation_labels = relabel[self.rows.labels], relabel[self.validation_labels]
            kept, checked = labels >= 0, (validation_labels >= 0) | (not is_stage)
            jobs.append(
                Job(
                    Strategy(member.parts + self.strategy.without(Ensemble).parts),
                    self.train[kept],
                    Rows(labels[kept], self.rows.groups[kept], member.classes),
                    self.validation[checked],
                    validation_labels[checked],
                    seed_of(self.seed, number),
                    self.cell_rows,
                    self.share * sizes[number] / sum(sizes),
                    self.is_stage or is_stage,
                )
            )
        return jobs

    def leaves(self) -> list["Job"]:
        return [leaf for member in self.members for leaf in member.leaves()] or [self]

    def refusal(self) -> str | None:
        try:
            reasons = [self.strategy.conflict(), *(part.refusal(self.rows) for part in self.strategy.parts)]
        except DrLabError:
            raise
        except Exception as error:  # it may be the user's own code
            return f"its `refusal` raised {type(error).__name__}: {error}"
        return next(filter(None, reasons), None) or next(filter(None, (job.refusal() for job in self.members)), None)

    def with_strategy(self, strategy: Strategy) -> "Job":
        return replace(self, strategy=strategy)

    @cached_property
    def first_draw(self) -> Draw:
        try:
            draw = Sampler(partial(self.strategy.draw, self.rows), 1, 1, self.seed).one_pass()
            self.rows.labels[draw.rows].max()  # some rows, and none but training rows
        except Exception as error:  # it may be the user's own code
            raise DrLabError(f"{self.strategy} cannot draw its rows: {type(error).__name__}: {error}") from error
        return draw

    @property
    def copies(self) -> int:
        return int(np.count_nonzero(self.first_draw.copies))

    def budgeted(self, schedule: Schedule, drawn: int) -> Schedule:
        """`drawn` is the length of one pass through the strategy's own draw."""
        natural = schedule.budget == "natural"
        steps = math.ceil(drawn / schedule.batch_size) if natural else max(round(schedule.steps * self.share), 1)
        changes: dict[str, object] = {"steps": steps}
        if self.is_stage:  # conditions and per-class metrics are about the whole task
            changes |= {"keep_if": {}, "stop_metric": "auc" if "[" in schedule.stop_metric else schedule.stop_metric}
        return schedule.model_copy(update=changes)

    def sampler(self, rows: Rows, schedule: Schedule) -> Sampler:
        mixing = self.strategy.one(Mixing)
        return Sampler(
            partial(self.strategy.draw, rows),
            schedule.steps,
            schedule.batch_size,
            self.seed,
            partial(mixing.partners, rows) if mixing else None,
            schedule.epochs,
        )
