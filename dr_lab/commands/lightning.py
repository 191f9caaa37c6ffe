"""One cell's LightningModule and DataModule, for the user's Trainer."""

from dr_lab.base.errors import DrLabError
from dr_lab.commands import Source
from dr_lab.config.experiment import HELD_OUT
from dr_lab.config.loading import load_experiment
from dr_lab.data.datamodule import BatchDataset, DataModule
from dr_lab.models.hardware import Hardware
from dr_lab.models.module import Classifier
from dr_lab.planning.plan import make_plan
from dr_lab.strategies import Correction, Ensemble, Refit, Retraining
from dr_lab.training import modules
from dr_lab.training.fitting import Fitter


def lightning(
    experiment: Source, *overrides: str, strategy: str = "none", fold: int = 0, seed: int | None = None
) -> tuple[Classifier, DataModule]:
    """Gives the LightningModule and the DataModule of one cell, for the experiment's first backbone.

    Args:
        experiment: The name of a shipped experiment, the path of a YAML file, or a dict with the same keys.
        *overrides: Settings such as "evaluation.folds=3", which take precedence over it.
        strategy: One of the experiment's strategies, which must need only one call of a Trainer.
        fold: The fold, counted from 0.
        seed: One of `evaluation.seeds`, by default the first.

    Returns:
        The module and the data. `fit` and `validate` use the fold's training and validation images, and `test` and
        `predict` its held-out images.

    Example:
        >>> import dr_lab, torch
        >>> from pytorch_lightning import Trainer
        >>> module, data = dr_lab.lightning("quick")
        >>> labels = torch.as_tensor(data.training.labels)
        >>> data.sampler = torch.utils.data.WeightedRandomSampler(1 / labels.bincount()[labels], len(labels))
        >>> trainer = Trainer(max_epochs=5, accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(module, datamodule=data)
        >>> torch.cat(trainer.predict(module, datamodule=data)).shape
        torch.Size([150, 5])
    """
    plan = make_plan(load_experiment(experiment, [*overrides, "training.solver=gradient"]))
    cells = (c for c in plan.cells if (c.id.strategy, c.id.fold) == (strategy, fold) and seed in (None, c.id.seed))
    if not (cell := next(cells, None)):
        raise DrLabError(
            f"This experiment has no cell with strategy={strategy}, fold={fold} and seed={seed}. "
            "Check `strategies`, `evaluation.folds` and `evaluation.seeds`."
        )
    setup, task = cell.setup, cell.tasks[0]
    if any(task.strategy.one(kind) for kind in (Ensemble, Correction, Retraining if setup.finetunes else Refit)):
        raise DrLabError(f"{strategy} takes more than one call of a Trainer. Use dr_lab.run for it.")
    fitter = Fitter(setup, plan.folder, Hardware.for_training(setup.experiment.training))
    start, held_out = fitter.start(), cell.scored[HELD_OUT]
    if setup.finetunes:
        module, data = modules.for_finetuning(setup, task, start, fitter.hardware)
        data.held_out = modules.subset_of(setup.images.batch, held_out, cell.variant.labels[held_out])
    else:
        cache = fitter.features(setup.start_key)
        module, data = modules.for_head(setup, task, cache)
        data.held_out = BatchDataset(cache.of(held_out).__getitem__, cell.variant.labels[held_out])
    data.held_out_ids = cell.variant.dataset.rows.image.iloc[held_out].tolist()
    return module, data
