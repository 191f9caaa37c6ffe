"""What a plan has to train, once sharing is counted, and the disk that it takes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from dr_lab.data.cache import FACTS
from dr_lab.data.fingerprints import FINGERPRINT
from dr_lab.planning.plan import Plan
from dr_lab.strategies import Refit, Retraining

FLOAT_BYTES = 4
PROBABILITY_BYTES = 22  # once in the cell, and once in a table
LOG_BYTES = 100_000  # a cell's history, W&B run and share of the report


@dataclass(frozen=True)
class Footprint:
    by_cell: pd.DataFrame
    run_bytes: int
    cache_bytes: int


def footprint(plan: Plan) -> Footprint:
    run: dict[object, int] = {}
    cache: dict[object, int] = {}
    rows = []
    for cell in plan.cells:
        setting, spec, experiment = cell.setting, cell.setting.spec, cell.study.experiment
        images, classes, feature_bytes = (
            len(setting.images),
            len(cell.study.dataset.classes),
            spec.width * FLOAT_BYTES,
        )
        cache[setting.images.digest] = images * (3 * int(np.prod(spec.size)) + FACTS.itemsize + FINGERPRINT.itemsize)
        cache[spec] = spec.parameters * FLOAT_BYTES
        run[cell.key] = images * classes * PROBABILITY_BYTES + LOG_BYTES
        if setting.pretraining or not setting.finetunes:
            run[setting.start_key] = spec.parameters * FLOAT_BYTES
        counts = {"networks": 0, "heads": 0, "copies": 0}
        for job in cell.leaves:
            copies = job.copies
            counts["copies"] += copies
            views = 1 + len(experiment.inference.flips)
            backbone = setting.network_key(job) if setting.finetunes else setting.start_key
            if setting.finetunes:
                counts["networks"] += backbone not in run
                run[backbone] = spec.parameters * FLOAT_BYTES
            else:
                views += experiment.training.views
                cache[backbone, str(job.strategy.copy_augmentation)] = (
                    round(1.7 * copies) * feature_bytes
                )  # over all folds
            cache[backbone] = images * views * feature_bytes
            head = setting.head_key(job)
            counts["heads"] += head not in run and bool(not setting.finetunes or job.strategy.one(Retraining))
            outputs = len(job.train) // 2 if job.strategy.one(Refit) else [*experiment.head.hidden, classes][0] + 2
            run[head] = outputs * feature_bytes
        rows.append(counts)
    return Footprint(pd.DataFrame(rows), sum(run.values()), sum(cache.values()))
