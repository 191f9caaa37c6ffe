"""The report of `dr-lab score`, which knows the models by their predictions alone."""

from collections.abc import Iterator

import numpy as np

from dr_lab.analysis.comparison import Comparison
from dr_lab.analysis.scoring import Scores
from dr_lab.base.console import counted
from dr_lab.base.versions import __version__
from dr_lab.config.experiment import HELD_OUT
from dr_lab.importing.given import GivenPredictions
from dr_lab.importing.tuning import PARTS
from dr_lab.reporting import answer, caveats
from dr_lab.reporting.display_names import listed, metric_name, set_name
from dr_lab.reporting.methods import tuning_aim
from dr_lab.reporting.page import Page
from dr_lab.reporting.paper.checklist import study_of
from dr_lab.reporting.paper.citations import without_citations
from dr_lab.reporting.paper.evaluation_text import MAX_T, WILSON, curve_sentences, decision_sentences
from dr_lab.run_folder.finished import FinishedRun

NO_PATIENTS = (
    "The patients are not known. If a patient has several images, the intervals are too narrow. "
    "If you have patient ids, add them in a column called group."
)


def write_report(folder: FinishedRun, given: GivenPredictions, comparison: Comparison) -> dict:
    """Gives what the terminal shows."""
    page, question = Page(comparison, given.is_synthetic), comparison.question
    like, models = next(iter(comparison.scores[HELD_OUT].values())), len(comparison.ranking())
    images = counted(sum(len(fold.labels) for fold in like.cells[0]), "held-out image")
    warnings = [*caveats.at_chance(comparison), *_reversed(comparison), *caveats.missed_targets(comparison)]
    warnings += [*given.warnings, *caveats.few_cases(comparison, given.has_patients)]
    paragraphs = [answer.verdict_lists(comparison), answer.to_settle(comparison), [_unseen(like)]]
    paragraphs += [answer.on_other_sets(comparison, comparison.chosen())]
    notes = given.notes + [
        f"The scores of {name} lie outside 0 to 1, so they only rank the images. Its untuned decisions and its "
        "calibration before recalibration are undefined."
        for name in question.without_scale
    ]
    tuning = list(_tuning(given, comparison))
    text = {
        "recommendation": _answer(comparison),
        "warnings": warnings + [NO_PATIENTS] * (not given.has_patients),
        "details": [" ".join(sentences) for sentences in paragraphs if sentences] + notes,
        "definitions": [*tuning, *answer.metric_definitions(comparison)],
    }
    methods = [
        f"We scored the predictions of {counted(models, 'model')} on the same {images}.",
        *(
            f"We also scored {counted(int(next(iter(arms.values())).confusions['tuned'].sum().round()), 'image')} "
            f"of {set_name(name)}."
            for name, arms in comparison.scores.items()
            if name != HELD_OUT and ":" not in name
        ),
        *tuning,
        *decision_sentences(comparison.metrics),
        f"Standard errors came from a jackknife over blocks of {'patients' if given.has_patients else 'images'}, and "
        "allowed for cases too rare to be in the sample.",
        WILSON,
        _unseen(like),
        *curve_sentences(comparison.metrics),
        f"The primary comparison was of each model with {question.baseline}, both tuned, on "
        f"{metric_name(question.metric, comparison.metrics)}, by paired t tests at 5% with {MAX_T}, "
        f"and an equivalence margin of {question.evaluation.margin:g}.",
        f"All other comparisons were exploratory. We used dr-lab {__version__}.",
    ]
    page.add_paper({"Evaluation": methods}, study_of(comparison, given.has_patients))
    return page.write(
        folder,
        "comparison.html",
        text,
        title=f"dr-lab: {folder.path.resolve().name}",
        about=f"These are the predictions of {counted(models, 'model')} on {images}. {page.positive_classes}.",
        methods=without_citations(" ".join(methods)),
    )


def _answer(comparison: Comparison) -> list[str]:
    question, chosen = comparison.question, comparison.chosen()
    metric, rivals = metric_name(question.metric, comparison.metrics), answer.primary_verdicts(comparison)
    row = comparison.rows_of(comparison.summary, chosen).loc[question.metric]
    if np.isnan(row.value):
        return [
            f"There is no answer, because the {metric} of {chosen.strategy} is undefined.",
            "That happens when a fold or set has no image of some class. Choose another metric in evaluation.metric.",
        ]
    score = f"The {metric} of {chosen.strategy} is {answer.with_interval(row)}."
    if rivals.empty:
        return [score, "No other model was compared with it."]
    if chosen.strategy != question.baseline:
        difference = answer.difference_of(comparison.rows_of(comparison.verdicts, chosen).loc[question.metric])
        allowance = f", which allows for the {len(rivals)} comparisons that were made" * (len(rivals) > 1)
        others = [arm for arm in comparison.ranking() if arm.strategy not in (chosen.strategy, question.baseline)]
        level = [arm.strategy for arm in others if not comparison.beats(chosen, arm)]
        return [
            f"The model {chosen.strategy} is better than {question.baseline}.",
            f"The difference in {metric} is {difference}{allowance}.",
            *[f"It is not shown to beat {listed(level)}." for _ in level[:1]],
            score,
        ]
    enough = " by enough to matter" * bool((rivals.verdict == "better").any())
    nearest = next(arm for arm in comparison.ranking() if arm != chosen)
    difference = answer.difference_of(comparison.rows_of(comparison.verdicts, nearest).loc[question.metric])
    which = (
        f"The highest-scoring of the others is {nearest.strategy}, whose" if len(rivals) > 1 else "The other model's"
    )
    return [
        f"No model is shown to beat {question.baseline}{enough}.",
        f"{which} difference in {metric} is {difference}.",
        score,
    ]


def _reversed(comparison: Comparison) -> Iterator[str]:
    for arm in comparison.ranking():
        if comparison.rows_of(comparison.summary, arm).high["auc"] < 0.5:
            yield f"The model {arm.strategy} does worse than chance. Check that its columns are of the right classes."


def _unseen(scores: Scores) -> str:
    """What the intervals cannot see."""
    outside = "They cannot see any setting that was chosen on these images."
    if scores.estimates["tuned"].is_of_one_model:
        return (
            "The intervals and verdicts are about these trained models, on other patients like these. They cannot see "
            f"training noise, so training a model again could give another verdict. {outside}"
        )
    return (
        "The intervals include the training noise that shows between folds and seeds. They cannot see that of a model "
        f"with only one. {outside}"
    )


def _tuning(given: GivenPredictions, comparison: Comparison) -> Iterator[str]:
    yield "Untuned means that each image gets its most probable class."
    validated = [arm.strategy for arm in comparison.ranking() if arm.strategy not in given.cross_fitted]
    if validated:
        yield f"For {listed(validated)}, tuned means {tuning_aim(comparison.metrics)}."
    if given.cross_fitted:
        yield (
            f"For {listed(given.cross_fitted)}, which had no validation images, tuning was cross-fitted: the held-out "
            f"images were cut into {PARTS} parts, and each was decided by "
            f"{tuning_aim(comparison.metrics, 'the other parts')}."
        )
