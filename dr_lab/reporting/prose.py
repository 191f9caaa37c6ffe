"""The report's sentences: the answer, and a methods paragraph that is true to the run."""

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import Comparison, Learner
from dr_lab.analysis.decisions import describe_aim
from dr_lab.analysis.statistics import BLOCKS
from dr_lab.config.experiment import BASELINE, HELD_OUT, MAIN, PRETRAIN
from dr_lab.config.section import name_and_options
from dr_lab.config.variants import BEST
from dr_lab.run_folder import RunFolder

SIDE_EFFECTS = ("auc", "sensitivity", "specificity", "ppv", "log_loss")
_WORDS = {"auc": "AUC", "ppv": "PPV", "npv": "NPV", "mcc": "MCC", "f1": "F1", "brier": "Brier score"}


def metric_name(metric: str) -> str:
    name, bracket, scope = metric.partition("[")
    return " ".join(_WORDS.get(word, word) for word in name.split("_")) + bracket + scope


def learner_name(learner: Learner, comparison: Comparison) -> str:
    several = len({other.backbone for other in comparison.scores[HELD_OUT]}) > 1
    return f"{learner.strategy} on {learner.backbone}" if several else learner.strategy


def number(value: float, signed: bool = False) -> str:
    return "undefined" if np.isnan(value) else f"{value:{'+' * signed}.3f}".replace("-", "−")


def _listed(words: list[str]) -> str:
    words = words if len(words) <= 6 else [*words[:5], f"{len(words) - 5} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _difference(row: pd.Series) -> str:
    return f"{number(row.difference, True)}, interval {number(row.low, True)} to {number(row.high, True)}"


def _own(table: pd.DataFrame, learner: Learner, decision: str) -> pd.DataFrame:
    chosen = (
        (table.variant == learner.variant) & (table.backbone == learner.backbone) & (table.strategy == learner.strategy)
    )
    return table[chosen & (table.set == HELD_OUT) & (table.decision == decision)].set_index("metric")


def answer(comparison: Comparison) -> list[str]:
    if not (ranking := comparison.ranking()):
        return ["Too few cells are done for an answer."]
    leader, metric = ranking[0], comparison.question.metric
    row, name = _own(comparison.summary, leader, "tuned").loc[metric], learner_name(leader, comparison)
    if np.isnan(row.value):
        return [
            f"Held-out {metric_name(metric)} is undefined, since a fold lacks a class. Choose another evaluation.metric."
        ]
    lead = f"{name} leads on {metric_name(metric)} with {number(row.value)} (95% interval {number(row.low)} to {number(row.high)})"
    if len(ranking) == 1:
        return [f"{lead.replace('leads on', 'is the only entry, on')}."]
    sure = (
        "it beats every other entry, so it is the best"
        if comparison.best()
        else (
            f"it is not shown to beat the rest, so nothing is called best. The runner-up is {learner_name(ranking[1], comparison)}"
        )
    )
    return [
        f"{lead}; {sure}.",
        *_against_baseline(comparison),
        *_costs(comparison, ranking),
        *_threshold(comparison, ranking),
    ]


def _against_baseline(comparison: Comparison) -> list[str]:
    primary = comparison.verdicts[comparison.verdicts.family == "primary"]
    if primary.empty:
        return []
    names = {
        verdict: [
            learner_name(Learner(*row), comparison) for row in own[["variant", "backbone", "strategy"]].to_numpy()
        ]
        for verdict, own in primary.groupby("verdict")
    }
    margin = comparison.question.evaluation.margin
    opening = (
        f"Better than plain training with a tuned threshold: {_listed(names['better'])}."
        if "better" in names
        else "No strategy is shown to beat plain training with a tuned threshold."
    )
    labels = {
        "worse": "Worse",
        "equivalent": f"Equivalent within {margin:g}",
        "undecided": "Undecided on this much data",
    }
    return [" ".join([opening, *(f"{label}: {_listed(names[v])}." for v, label in labels.items() if v in names)])]


def _challenger(comparison: Comparison, ranking: list[Learner]) -> Learner | None:
    rivals = (x for x in ranking if x.strategy != BASELINE and x._replace(strategy=BASELINE) in ranking)
    return next(rivals, None)


def _costs(comparison: Comparison, ranking: list[Learner]) -> list[str]:
    if not (challenger := _challenger(comparison, ranking)):
        return []
    own, name = _own(comparison.verdicts, challenger, "tuned"), learner_name(challenger, comparison)
    row = own.loc[comparison.question.metric]
    worse = [
        f"{metric_name(metric)} ({number(own.difference[metric], True)})"
        for metric in SIDE_EFFECTS
        if own.verdict[metric] == "worse" and metric != comparison.question.metric
    ]
    elsewhere = (
        f"it is worse on {_listed(worse)}"
        if worse
        else "it is not shown worse on AUC, sensitivity, specificity, PPV or log loss"
    )
    return [
        f"The strongest strategy, {name}, differs from none by {_difference(row)} ({row.verdict}). Elsewhere, {elsewhere} (exploratory)."
    ]


def _threshold(comparison: Comparison, ranking: list[Learner]) -> list[str]:
    """Whether tuning alone gives what the strategies give under argmax."""
    scores, metric = comparison.scores[HELD_OUT], comparison.question.metric
    baseline = next((x for x in ranking if x.strategy == BASELINE), None)
    if not baseline or metric not in scores[baseline].metrics.of_decisions:
        return []
    own = scores[baseline]
    row = comparison.between([(own, "tuned", own, "argmax")]).iloc[0]
    text = f"Tuning alone takes {learner_name(baseline, comparison)} from {number(own.value(metric, 'argmax'))} to "
    text += f"{number(own.value(metric))} ({_difference(row)})"
    if rivals := [x for x in ranking if x.strategy != BASELINE and x.backbone == baseline.backbone]:
        top = max(rivals, key=lambda x: np.nan_to_num(scores[x].value(metric, "argmax"), nan=-np.inf))
        text += f"; the highest that a strategy reaches under argmax is {number(scores[top].value(metric, 'argmax'))} ({top.strategy})"
    return [text + "."]


def methods(folder: RunFolder, comparison: Comparison) -> str:
    return " ".join(filter(None, [*_data(folder), *_training(folder), *_scoring(folder, comparison)]))


def _data(folder: RunFolder) -> list[str]:
    record, experiment = folder.record, folder.experiment
    data, facts, evaluation = record.audit["sets"][MAIN], record.facts, record.question.evaluation
    counts = ", ".join(f"{name}: {count:,}" for name, count in data["counts"].items())
    grouped = (
        "Images of one patient or lesion, and duplicate images,"
        if data["has_patients"]
        else "Patient ids were not known; duplicate images"
    )
    inner = (
        "The given validation part"
        if facts["has_own_validation"]
        else (f"A grouped, stratified {evaluation.validation:.0%} of the remaining images, drawn anew for each seed,")
    )
    return [
        f"We studied {data['images']:,} {'synthetic ' * bool(experiment.data.synthetic)}images ({counts}), "
        f"with {_listed(list(record.question.classes.positive))} as positive.",
        f"We set {facts['test_images']:,} of them aside as a test set." if facts["test_images"] else "",
        f"We used {facts['split']}, with {len(evaluation.seeds)} seed{'s' * (len(evaluation.seeds) > 1)}.",
        f"{grouped} were kept in one part.",
        f"{inner} served for early stopping, checkpoint choice, thresholds and recalibration.",
        f"Preprocessing was: {', '.join(facts['steps']).replace('_', ' ')}.",
    ]


def _training(folder: RunFolder) -> list[str]:
    record, experiment = folder.record, folder.experiment
    training, facts = experiment.training, record.facts
    frozen = training.mode == "frozen"
    sentences = []
    if PRETRAIN in record.audit["sets"]:
        images = record.audit["sets"][PRETRAIN]["images"]
        sentences.append(
            f"Each backbone was first trained on {images:,} images of another set, none shared with a scored set."
        )
    for name, spec in record.backbones.items():
        schedule = facts["schedules"][name]
        start = {"pretrained": "timm's pretrained weights", "random": "random weights"}.get(
            spec.weights, "weights from a file"
        )
        how = (
            "frozen under a new head"
            if frozen
            else f"fine-tuned in its last {training.blocks} blocks"
            if training.blocks
            else "fine-tuned"
        )
        sentences.append(
            f"{spec.model} ({start}, {spec.size[0]} × {spec.size[1]} px) was {how}, with {schedule['optimizer']} at a rate of "
            f"{schedule['lr']:g} ({schedule['shape']} schedule) and batches of {schedule['batch_size']}, for "
            f"{f'{training.rounds} rounds of ' * (training.rounds > 1)}at most {schedule['epochs']} epochs."
        )
    transforms = [name_and_options(entry)[0] for entry in facts["augmentation"]] if training.views or not frozen else []
    views = f", as {training.views} fixed views of each image beside the plain one" * frozen
    conditions = [f"{metric_name(name)} at least {least:g}" for name, least in training.keep_if.items()]
    return [
        *sentences,
        f"All strategies shared one augmentation ({', '.join(transforms)}){views}."
        if transforms
        else "There was no base augmentation.",
        "Every strategy had the same cap on optimiser steps; a head retrained after fine-tuning came on top, as did its control's."
        if training.budget == "equal" and not frozen
        else "Every strategy trained by gradient had the same cap on optimiser steps."
        if training.budget == "equal"
        else "Each strategy's epoch was one pass through its own draw, so budgets were not equal.",
        f"The checkpoint with the best validation {metric_name(training.stop_metric)} was kept"
        + (f", among those with {_listed(conditions)} if any had," if conditions else "")
        + f" and patience was {training.patience} epochs.",
        f"Each strategy had {facts['trials']} trials, of which inner validation chose one in each fold."
        * (facts["trials"] > 1),
        f"These are the settings of the first of {len(facts['variants'])} variants." * (len(facts["variants"]) > 1),
        "Inner validation chose among the variants within each outer fold." * (record.question.variant == BEST),
        f"Predictions averaged the {experiment.inference.average} of {len(experiment.inference.flips) + 1} flipped views."
        * bool(experiment.inference.flips),
        "Blend weights were fitted on inner validation in each fold." * bool(experiment.blends),
    ]


def _scoring(folder: RunFolder, comparison: Comparison) -> list[str]:
    question, packages = comparison.question, folder.record.packages
    aim = describe_aim(next(iter(comparison.scores[HELD_OUT].values())).metrics)
    kind = "quadratic " * (question.metric == "kappa" and question.classes.ordinal)
    return [
        f"Decisions were taken by argmax, and by a tuned rule {aim}.",
        "Metrics were computed for each fold and seed and then averaged; rates pooled their counts within a seed.",
        f"Variances add a jackknife over up to {BLOCKS} blocks of groups to the variance between seeds and folds, "
        "with an allowance for overlapping training sets.",
        f"The primary comparison was each strategy against plain training, both tuned, on held-out {kind}{metric_name(question.metric)}, "
        f"by paired t tests with Holm's correction at 5% and an equivalence margin of {question.evaluation.margin:g}; "
        "all others are exploratory.",
        f"We used dr-lab {packages['dr-lab']}, PyTorch {packages['torch']} and timm {packages['timm']}.",
    ]
