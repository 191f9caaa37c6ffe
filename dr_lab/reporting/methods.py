"""A methods paragraph that is true to the run."""

from dr_lab.analysis.comparison import Comparison
from dr_lab.analysis.decisions import describe_aim
from dr_lab.analysis.statistics import BLOCKS
from dr_lab.config.experiment import HELD_OUT, MAIN, PRETRAIN
from dr_lab.config.section import name_and_options
from dr_lab.config.variants import BEST
from dr_lab.reporting.words import listed, metric_name
from dr_lab.run_folder import RunFolder

FEATURES = {"pooled": "pooled output", "stages": "pooled output and statistics of four stages", "map": "last map"}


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
        f"with {listed(list(record.question.classes.positive))} as positive.",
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
            f"frozen under a new head on its {FEATURES[spec.features]}"
            if frozen
            else f"fine-tuned in its last {training.blocks} blocks"
            if training.blocks
            else "fine-tuned"
        )
        sentences.append(
            f"{spec.model} ({start}, {spec.size[0]} × {spec.size[1]} px) was {how}, "
            f"with {schedule['optimizer']} at a rate of "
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
        "Every strategy had the same cap on optimiser steps; "
        "a head retrained after fine-tuning came on top, as did its control's."
        if training.budget == "equal" and not frozen
        else "Every strategy trained by gradient had the same cap on optimiser steps."
        if training.budget == "equal"
        else "Each strategy's epoch was one pass through its own draw, so budgets were not equal.",
        f"The checkpoint with the best validation {metric_name(training.stop_metric)} was kept"
        + (f", among those with {listed(conditions)} if any had," if conditions else "")
        + ", never from a head's first 30% of epochs," * frozen
        + f" and patience was {training.patience} epochs.",
        f"Each strategy had {facts['trials']} trials, of which inner validation chose one in each fold."
        * (facts["trials"] > 1),
        f"These are the settings of the first of {len(facts['variants'])} variants." * (len(facts["variants"]) > 1),
        "Inner validation chose among the variants within each outer fold." * (record.question.variant == BEST),
        f"We averaged the {experiment.inference.average} of {len(experiment.inference.flips) + 1} flipped views."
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
        f"The primary comparison was each strategy against plain training, both tuned, "
        f"on held-out {kind}{metric_name(question.metric)}, "
        f"by paired t tests with Holm's correction at 5% and an equivalence margin of {question.evaluation.margin:g}; "
        "all others are exploratory.",
        f"We used dr-lab {packages['dr-lab']}, PyTorch {packages['torch']} and timm {packages['timm']}.",
    ]
