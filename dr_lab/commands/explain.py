"""`explain`: a local page of a run's worst errors, with saliency maps, and of labels to read again."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from dr_lab.analysis.comparison import Comparison
from dr_lab.base.console import counted, say
from dr_lab.commands.load_model import choose_models, describe_models, embedding_specs, predictor_of
from dr_lab.explaining.errors import deciding_models, judged_images
from dr_lab.explaining.labels import conflicting_duplicates, doubted_labels
from dr_lab.explaining.page import ErrorLists, errors_page
from dr_lab.explaining.pictures import mapped_inputs
from dr_lab.explaining.run_images import find_images, with_overrides
from dr_lab.run_folder.finished import EXPLAINED_FILES, SCORED_TABLE, FinishedRun
from dr_lab.run_folder.records import SavedModel

PAGE, ERRORS, CANDIDATES = EXPLAINED_FILES


class Explanation(NamedTuple):
    page: Path
    errors: pd.DataFrame
    candidates: pd.DataFrame


def explain(
    run_dir: str | Path,
    *overrides: str,
    strategy: str | None = None,
    backbone: str | None = None,
    seed: int | None = None,
    plugins: str | Sequence[str] = (),
) -> Explanation:
    """Writes errors.html in a run folder. It shows patients' images and ids, so keep it local.

    The page has the worst errors with their saliency maps, and the labels that are candidates for a second reading.

    Args:
        run_dir: The folder of a finished run.
        *overrides: Where the data is now, if it has moved, such as "data.root=/data/aptos".
        strategy: The strategy, as the experiment names it. By default it is the one that the report recommends.
        backbone: The backbone or blend, with the same default.
        seed: By default, the experiment's first seed.
        plugins: The plugins that define the backbone, if it is your own.

    Returns:
        The path of the `page`, and two DataFrames, `errors` and `candidates`. They are also written to errors.csv
        and label_candidates.csv, whose columns docs/explain.md describes.

    Raises:
        DrLabError: If the run's images cannot be found, or are no longer the files that it scored.

    Example:
        >>> import dr_lab
        >>> folder = dr_lab.run("quick").path
        data: 300 images ...
        >>> found = dr_lab.explain(folder, strategy="none")
        Explaining plain training on small CNN, ...
        >>> found.page.name, bool((found.errors.label != found.errors.prediction).all())
        ('errors.html', True)
    """
    folder = FinishedRun(Path(run_dir))
    conflicts = conflicting_duplicates(folder.table("audit/duplicates.csv"))
    record, experiment = folder.record, with_overrides(folder.experiment, overrides)
    folds, how = _folds(folder, strategy, backbone, seed, plugins), folder.experiment.inference.folds
    say(f"Explaining {describe_models(folds)}.")
    folder.check_tables()
    predictions = folder.table(SCORED_TABLE)
    lists = ErrorLists(
        judged_images(predictions, folds, record.question, how),
        doubted_labels(predictions, folder.models, record.question),
        conflicts,
    )
    images = find_images(folder, experiment, folds, lists.judged) if folder.experiment.reads_images else None
    mapped = {}
    if images and not embedding_specs(folds):
        mapped = mapped_inputs(
            lists.shown_errors,
            images,
            record.question,
            lambda fold: predictor_of(folder, deciding_models(folds, fold, how)),
        )
    page = errors_page(record, describe_models(folds), lists, images, mapped)
    errors = lists.errors.reset_index(drop=True)
    candidates = pd.concat([lists.doubted, lists.conflicts], ignore_index=True)
    with FinishedRun.locked(folder.path) as locked:
        locked.write_table(ERRORS, errors)
        locked.write_table(CANDIDATES, candidates)
        locked.inventory.write_text(PAGE, page)
    images_to_read = len(candidates.drop_duplicates(["set", "image"]))
    say(
        f"{counted(len(errors), 'error')}: {folder.path / ERRORS}\n"
        f"{counted(images_to_read, 'candidate')} for a second reading: {folder.path / CANDIDATES}\n"
        f"Page: {folder.path / PAGE}\nThese files hold patients' data, so keep them local."
    )
    return Explanation(folder.path / PAGE, errors, candidates)


def _folds(
    folder: FinishedRun, strategy: str | None, backbone: str | None, seed: int | None, plugins: str | Sequence[str]
) -> list[SavedModel]:
    """Every fold of one arm and seed, also where `predict` would use only the median one."""
    if strategy is None:
        summary = folder.table("summary.csv")
        summary = summary if backbone is None else summary[summary.backbone == backbone]
        # The saved tables are enough for a recommendation, and spare the time of scoring again.
        saved = Comparison(folder.record.question, {}, summary, folder.table("verdicts.csv"), pd.DataFrame())
        if arm := saved.recommended():
            strategy, backbone = arm.strategy, arm.backbone
    first = choose_models(folder, strategy, backbone, None, seed, plugins)[0]
    return [model for model in folder.models if (model.arm, model.seed) == (first.arm, first.seed)]
