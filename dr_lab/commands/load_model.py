"""Chooses among a finished run's models, and loads them as one nn.Module."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dr_lab.analysis.comparison import rank_arms
from dr_lab.base.errors import DrLabError, suggestion
from dr_lab.config.section import as_list
from dr_lab.models.spec import BackboneSpec, mean_of, networks_in
from dr_lab.reporting.display_names import backbone_name, strategy_name
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.run_folder.fold_ensemble import ensemble_members
from dr_lab.run_folder.records import ALL_FOLDS, SavedModel
from dr_lab.strategies.plugins import load_plugin

if TYPE_CHECKING:
    from dr_lab.models.predictor import Predictor


def load_model(
    run_dir: str | Path,
    *,
    strategy: str | None = None,
    backbone: str | None = None,
    fold: int | None = None,
    seed: int | None = None,
    plugins: str | Sequence[str] = (),
) -> "Predictor":
    """Loads the model that `predict` would use, as one `torch.nn.Module` from pixels to probabilities.

    Args:
        run_dir: The folder of a finished run.
        strategy: The strategy, as the experiment names it. By default it is the one with the highest held-out score.
        backbone: The backbone or blend, with the same default.
        fold: One fold's model. By default the folds are averaged.
        seed: By default, the experiment's first seed.
        plugins: The plugins that define the backbone, if it is your own.

    Returns:
        A module in evaluation mode, on the CPU. It takes preprocessed RGB images of shape (batch, height, width, 3)
        on the scale of 0 to 255, which its method `preprocess` makes from files. It gives probabilities of shape
        (batch, classes), which are the `p_<class>` columns of `predict`.

    Example:
        >>> import dr_lab, PIL.Image
        >>> PIL.Image.new("RGB", (64, 64), "darkred").save("new.png")
        >>> folder = dr_lab.run("quick").path
        data: 300 images ...
        >>> model = dr_lab.load_model(folder, strategy="class_weights")
        >>> model(*model.preprocess(["new.png"])).shape, model.classes
        (torch.Size([1, 5]), ('0', '1', '2', '3', '4'))
    """
    folder = FinishedRun(Path(run_dir))
    return predictor_of(folder, choose_models(folder, strategy, backbone, fold, seed, plugins))


def describe_models(folds: list[SavedModel]) -> str:
    if folds[0].fold == ALL_FOLDS:
        return f"the adapted model on {backbone_name(folds[0].backbone)}"
    first, numbers = folds[0], ", ".join(str(model.fold) for model in folds)
    arm = f"{strategy_name(first.strategy)} on {backbone_name(first.backbone)}"
    return f"{arm}, seed {first.seed}, fold{'s' * (len(folds) > 1)} {numbers}"


def embedding_specs(folds: list[SavedModel]) -> set[BackboneSpec]:
    return {x.spec for saved in folds for x in networks_in(saved.model) if x.spec.library == "embeddings"}


def predictor_of(folder: FinishedRun, folds: list[SavedModel]) -> "Predictor":
    from dr_lab.models.predictor import Predictor, load_heads

    if embedding_specs(folds):
        raise DrLabError(
            f"{folds[0].backbone} was trained on a table of embeddings, so dr-lab has no network from pixels to "
            "probabilities. Give `dr-lab predict` a table of new embeddings, or choose another backbone."
        )
    classes = folder.record.question.classes
    model = mean_of([saved.model for saved in folds], len(classes))
    return Predictor(model, load_heads(model, folder.checked_weights), folder.checked_weights, classes.names)


def choose_models(
    folder: FinishedRun,
    strategy: str | None,
    backbone: str | None,
    fold: int | None,
    seed: int | None,
    plugins: str | Sequence[str],
) -> list[SavedModel]:
    """The folds of one arm and seed. Of the arms that match, it is the one that the report ranks highest."""
    for plugin in as_list(plugins):  # never the run's own, since a run folder may come from anyone
        load_plugin(str(plugin))
    question = folder.record.question
    models = [model for model in folder.models if model.variant == question.variant]
    for key, wanted in (("backbone", backbone), ("strategy", strategy), ("seed", seed), ("fold", fold)):
        known = [str(getattr(model, key)) for model in models]
        if wanted is not None and str(wanted) not in known:
            raise DrLabError(f"{folder.path} has no {key} '{wanted}'. {suggestion(str(wanted), known)}")
        models = [model for model in models if wanted in (None, getattr(model, key))]

    ranks = {arm: rank for rank, arm in enumerate(rank_arms(folder.table("summary.csv"), question))}
    if not all(model.arm in ranks for model in models):
        raise folder.damaged("summary.csv")
    first = min(models, key=lambda model: ranks[model.arm])
    folds = [model for model in models if (model.arm, model.seed) == (first.arm, first.seed)]
    return ensemble_members(folds, folder.experiment.inference.folds)
