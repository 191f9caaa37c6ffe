"""Methods that are true to the run: in sections with citations for a paper, and as one paragraph for the report."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

from dr_lab.analysis.comparison import Comparison
from dr_lab.analysis.decisions import objective_name
from dr_lab.analysis.metrics import Metrics
from dr_lab.analysis.registry import metric_of
from dr_lab.analysis.uncertainty import BLOCKS
from dr_lab.base.console import counted
from dr_lab.config.experiment import BASELINE, HELD_OUT, MAIN, PRETRAIN
from dr_lab.config.section import name_and_options
from dr_lab.config.sweep import BEST
from dr_lab.config.training import HUB
from dr_lab.models.schedule import COMPONENTS, Schedule
from dr_lab.models.spec import networks_in
from dr_lab.reporting.answer import score_definition
from dr_lab.reporting.display_names import backbone_name, listed, metric_name, strategy_name
from dr_lab.reporting.paper.citations import cite, without_citations
from dr_lab.reporting.paper.evaluation_text import MAX_T, WILSON, curve_sentences, decision_sentences
from dr_lab.reporting.paper.set_text import class_counts, exclusions, external_sets, size_of, training_sets
from dr_lab.reporting.paper.strategy_text import strategy_sentences
from dr_lab.run_folder.finished import FinishedRun

WEIGHTS = {"pretrained": "timm's pretrained weights", "random": "random weights"}
FEATURES = {
    "pooled": "pooled output",
    "stages": "features from four depths of the network",
    "map": "last feature map",
}
OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}
# By a word in the model's name.
ARCHITECTURES = {
    r"efficientnet_b\d": "tan2019",
    r"^resnet\d": "he2016",
    r"^densenet\d": "huang2017",
    "^convnext_": "liu2022",
    "dinov2": "oquab2023",
}
STRATEGIES = "Imbalance strategies"


def method_sections(folder: FinishedRun, comparison: Comparison) -> dict[str, list[str]]:
    """The sentences under each heading. They hold the marks of paper/citations.py."""
    record, cells = folder.record, folder.table("cells.csv")
    sections: dict[str, Iterable[str]] = {
        "Data": [*_data(folder), *training_sets(record), *external_sets(record)],
        "Models and training": [*_backbones(folder), *_training(folder, comparison), *_choices(folder)],
        STRATEGIES: strategy_sentences(cells[cells.variant == record.question.variant], record.facts["variants"]),
        "Evaluation": _scoring(folder, comparison),
    }
    return {heading: kept for heading, sentences in sections.items() if (kept := list(filter(None, sentences)))}


def paragraph_of(sections: dict[str, list[str]]) -> str:
    """It only names the strategies, as their definitions could fill a page."""
    return without_citations(" ".join(" ".join(sections[heading]) for heading in sections if heading != STRATEGIES))


def methods(folder: FinishedRun, comparison: Comparison) -> str:
    return paragraph_of(method_sections(folder, comparison))


def _data(folder: FinishedRun) -> list[str]:
    record, experiment = folder.record, folder.experiment
    data, facts, evaluation = record.audit["sets"][MAIN], record.facts, record.question.evaluation
    grouped = (
        "Images of one patient or lesion, and duplicate images,"
        if data["has_patients"]
        else "Patient ids were not known. Duplicate images"
    )
    inner = (
        "The given validation subset"
        if facts["has_own_validation"]
        else (f"A grouped, stratified {evaluation.validation:.0%} of the remaining images, drawn anew for each seed,")
    )
    validation = f"{inner} served as validation images, which chose the epoch, the thresholds and the calibration."
    if folds := facts.get("inner_folds"):
        validation = (
            f"Within each fold, a grouped, stratified {folds}-fold cross-validation of the training images gave the "
            "validation predictions, which chose the penalty, the thresholds and the calibration. The head that was "
            "scored was then fitted on all of the fold's training images."
        )
    elif experiment.training.solver == "exact":
        validation = validation.replace("the epoch", "the penalty")
    images = size_of(data, "synthetic image" if experiment.data.synthetic else "image")
    positive, scale = list(record.question.classes.positive) or ["no class"], facts.get("intensity")
    return [
        f"We studied {images} ({class_counts(data)}), with {listed(positive, len(positive))} as positive.",
        exclusions(data, "the data set"),
        f"We set {facts['test_images']:,} of them aside as a test set." if facts["test_images"] else "",
        f"We used {facts['split']}, with {counted(len(evaluation.seeds), 'seed')}.",
        "Each seed had other folds." if record.question.folds_vary else "",
        f"{grouped} were never split between training and evaluation.",
        f"We did not train on {counted(copies, 'image')} whose altered duplicates were in a subset that was held out."
        if (copies := facts.get("untrained_copies"))
        else "",
        validation,
        f"In images of more than 8 bits, {scale[0]:g} became black and {scale[1]:g} white."
        if isinstance(scale, list)
        else "",
        f"The preprocessing steps were: {', '.join(facts['steps']).replace('_', ' ')}." * bool(facts["steps"]),
    ]


def _values(schedules: list[Schedule], name: str) -> str:
    """One value, or those that folds or a sweep's chosen variants had."""
    values = sorted({getattr(schedule, name) for schedule in schedules})
    shown = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values]
    return f"{shown[0]} to {shown[-1]}" if len(shown) > 3 else " or ".join(shown)


def _optimisation(schedules: list[Schedule]) -> str:
    if penalties := schedules[0].penalties:
        penalty = f"of {penalties[0]:g}"
        if len(penalties) > 1:
            penalty = (
                f"that each strategy chose by its own loss on validation, from {penalties[0]:g} to {penalties[-1]:g}"
            )
        return (
            f"solved to convergence by L-BFGS on up to {COMPONENTS} principal components, with an L2 penalty {penalty}"
        )
    of = partial(_values, schedules)
    optimizer = " or ".join(OPTIMIZERS[name] for name in of("optimizer").split(" or "))
    rounds = f"{of('rounds')} rounds of " if of("rounds") != "1" else ""
    falling = f", times {of('layer_decay')} for each earlier block" if of("layer_decay") != "1" else ""
    if steps := schedules[0].step_after:
        falling += f", times {of('step_factor')} after epoch {listed(list(map(str, steps)))}"
    if schedules[0].warm_up:
        falling += f", with a warm-up of {of('warm_up')} epochs"
    if schedules[0].average_weights:
        falling += f", with a moving average of the weights over about {of('average_weights')} epochs"
    biases = " (on biases too)" if schedules[0].decay_biases else ""
    decay = of("weight_decay" if schedules[0].trains_backbone else "head_weight_decay")
    return (
        f"with {optimizer} at a learning rate of {of('lr')} ({of('shape')} schedule{falling}), "
        f"a weight decay of {decay}{biases} and batches of {of('batch_size')}, "
        f"for {rounds}at most {of('epochs')} epoch{'s' * (of('epochs') != '1')} "
        f"with a patience of {of('patience')}"
    )


def _backbones(folder: FinishedRun) -> Iterator[str]:
    """From the settings that each fit saved."""
    record = folder.record
    if PRETRAIN in record.audit["sets"]:
        images = record.audit["sets"][PRETRAIN]["images"]
        yield f"Each backbone was first trained on {images:,} images of another set, none shared with a scored set."
        if doubtful := record.audit["sets"][PRETRAIN].get("ids_in_other_sets"):
            yield f"Of that set's patient ids, {doubtful:,} also occur in a scored set."
    alike: dict[tuple, list[Schedule]] = defaultdict(list)
    for fit in record.fits:
        schedule = fit.schedule
        alike[
            fit.backbone, fit.spec, schedule.stage, schedule.blocks, tuple(schedule.hidden), tuple(schedule.penalties)
        ].append(schedule)
    for (backbone, spec, stage, blocks, hidden, _), schedules in alike.items():
        if spec.library == "embeddings":
            head = f"A head with hidden layers of {listed(list(map(str, hidden)))} units" if hidden else "A linear head"
            table = f"the ready-made embeddings {backbone} ({spec.width:,} numbers an image, with no augmentation)"
            yield f"{head} was fitted on {table}, {_optimisation(schedules)}."
            continue
        start = WEIGHTS.get(spec.weights, "weights from a file")
        if spec.weights.startswith(HUB):
            start = f"the weights of {spec.weights.removeprefix(HUB)} on Hugging Face"
        layers = f" (hidden layers of {listed(list(map(str, hidden)))} units)" if hidden else ""
        head = f"head{layers} on its {FEATURES[spec.features]}"
        extent = f" in its last {counted(blocks, 'block')}" if blocks else ""
        how = {
            "pretraining": "pre-trained",
            "frozen": f"frozen under a new {head}",
            "finetuning": f"fine-tuned{extent} under a {head}",
            "retraining": "then given a new head by the strategies that retrain it",
        }[stage]
        is_named = spec.weights not in WEIGHTS  # it is then more than its architecture
        name = backbone_name(backbone if is_named else spec.model.partition(".")[0])
        size = f"{spec.size[0]} × {spec.size[1]} px"
        name += cite(*(key for pattern, key in ARCHITECTURES.items() if re.search(pattern, spec.model)))
        yield f"The backbone {name} ({spec.model}, {start}, {size}) was {how}, {_optimisation(schedules)}."


def _training(folder: FinishedRun, comparison: Comparison) -> Iterator[str]:
    schedules = [fit.schedule for fit in folder.record.fits if fit.schedule.stage in ("frozen", "finetuning")]
    metrics, strategies = comparison.metrics, dict.fromkeys(arm.strategy for arm in comparison.scores[HELD_OUT])
    if names := [strategy_name(name) for name in strategies if name != BASELINE]:
        yield f"We compared plain training with these strategies: {', '.join(names)}."
    frozen = [schedule for schedule in schedules if schedule.stage == "frozen"]
    augmented = [s for s in schedules if s.augmentation and (s.views or s.trains_backbone)]
    if augmented:
        transforms = dict.fromkeys(", ".join(name_and_options(x)[0] for x in s.augmentation) for s in augmented)
        yield f"All strategies shared one augmentation ({'; or '.join(transforms)}){cite('buslaev2020')}."
        if frozen:
            views = _values([s for s in frozen if s.augmentation] or frozen, "views")
            yield f"A frozen backbone saw each image and {views} augmented version{'s' * (views != '1')} of it."
    else:
        yield "There was no base augmentation."

    if not (schedules := [schedule for schedule in schedules if not schedule.penalties]):
        yield "A strategy that samples was given as a weight for each image, equal to how often it draws that image."
        return
    if any(schedule.budget == "natural" for schedule in schedules):
        yield "Each strategy's epoch was one pass through the images that it draws, so budgets were not equal."
    elif len(frozen) == len(schedules):
        yield "Every head had the same cap on optimiser steps."
    else:
        yield "Every strategy had the same cap on optimiser steps."
        if folder.record.facts.get("two_passes"):
            yield "A step that passes through the network twice, as a sharpness-aware one does, counted as two."
        yield "The steps that retrain a head after fine-tuning were not counted, for a strategy or for its control."

    stop_metrics = dict.fromkeys(metric_name(schedule.stop_metric, metrics) for schedule in schedules)
    kept = f"The checkpoint with the best validation {' or '.join(stop_metrics)} was kept"
    conditions = [
        f"{metric_name(name, metrics)} at least {least:g}" for s in schedules for name, least in s.keep_if.items()
    ]
    if conditions:
        kept += f", among those with {listed(list(dict.fromkeys(conditions)))} if any had"
    if schedules:
        yield f"{kept}."
    # Older runs, which record no inner folds, had no such preference.
    if "inner_folds" in folder.record.facts and any(metric_of(s.stop_metric).kind == "curve" for s in schedules):
        yield "Later epochs were preferred, the more so the fewer validation images the rarest class had."
    if frozen:
        yield f"On a frozen backbone, no checkpoint was kept from the first {frozen[0].burn_in:.0%} of the epochs."


def _choices(folder: FinishedRun) -> Iterator[str]:
    facts, variant = folder.record.facts, folder.record.question.variant
    networks = [network for saved in folder.models if saved.variant == variant for network in networks_in(saved.model)]
    if facts["trials"] > 1:
        yield f"Each strategy had {facts['trials']} trials, of which the validation images chose one in each fold."
    if len(facts["variants"]) > 1:
        what = (
            "data, split, preprocessing and decision rule"
            if variant == BEST and folder.record.format > 1
            else "settings"
        )
        yield f"These are the {what} of the first of {len(facts['variants'])} variants."
    if variant == BEST:
        yield "The validation images chose among the variants within each fold."
    for average, flips in dict.fromkeys((x.inference.average, len(x.inference.flips)) for x in networks):
        if flips:
            yield f"We averaged the {average} of {flips + 1} flipped views."
    if folder.experiment.blends:
        yield "Blend weights were fitted on the validation images in each fold."


def tuning_aim(metrics: Metrics, images: str = "the validation images") -> str:
    aim = metrics.evaluation.decision
    if aim.cut_points:
        return f"cut points fixed at {', '.join(f'{cut:g}' for cut in aim.cut_points)}"
    goal = f"the best {metric_name(objective_name(metrics), metrics)}"
    for name in ("sensitivity", "specificity"):
        if target := getattr(aim, name):
            goal = f"a {name} of at least {target:g}"
    if aim.sensitivity and aim.confidence:
        goal += f" with {100 * aim.confidence:g}% confidence"
    if aim.cost_ratio:
        goal = f"the least cost, where a missed positive costs as much as {aim.cost_ratio:g} false positives"
    return f"thresholds chosen on {images} for {goal}"


def _scoring(folder: FinishedRun, comparison: Comparison) -> list[str]:
    question, packages, metrics = comparison.question, folder.record.packages, comparison.metrics
    return [
        f"Each image was classified twice: as its most probable class (untuned), and by {tuning_aim(metrics)} (tuned).",
        *decision_sentences(metrics),
        "Metrics were computed for each fold and seed and then averaged, except that the counts behind rates such as "
        "sensitivity were pooled over the folds of a seed.",
        *["Macro AUC is the mean of the AUCs of each class against the rest."] * metrics.is_macro("auc"),
        *score_definition(comparison),
        f"Standard errors combined a jackknife over up to {BLOCKS} random blocks of the groups with the "
        "variance between seeds and between folds, and allowed for overlapping training sets "
        "and for cases too rare to be in the sample.",
        WILSON,
        *curve_sentences(metrics),
        f"We described the cohort by {listed(subgroups, len(subgroups))}, and compared each subgroup with the largest "
        "one, under the same thresholds, with a correction for the number of subgroups."
        if (subgroups := folder.experiment.subgroup_columns)
        else "",
        "The primary comparison was of each strategy with plain training, both tuned, "
        f"on held-out {metric_name(question.metric, metrics)}, "
        f"by paired t tests at 5% with {MAX_T}, "
        f"and an equivalence margin of {question.evaluation.margin:g}.",
        "All other comparisons were exploratory.",
        f"We used dr-lab {packages['dr-lab']}, PyTorch {packages['torch']}{cite('paszke2019')} "
        f"and timm {packages['timm']}{cite('wightman2019')}.",
    ]
