"""The `tuned` decision rule, and the recalibration. Both are fitted on the validation images alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import betainc

from dr_lab.analysis.calibration import fit_calibration
from dr_lab.analysis.formulas import two_by_two
from dr_lab.analysis.metrics import Metrics
from dr_lab.analysis.registry import metric_of
from dr_lab.base.classes import Classes
from dr_lab.base.errors import DrLabError
from dr_lab.config.evaluation import Decision
from dr_lab.standalone.decisions import apply_rule, log_of, recalibrated

MOST_CANDIDATES = 600
SWEEPS = 4
# How far an image's label is replaced by its recalibrated probabilities. With hard labels alone, a cut
# point chases the few images beside it.
LABEL_SOFTENING = 0.8
# With this many images of the rarest class, the softening is halfway from there to 1. At 1 the labels only set the
# calibration, and the threshold is the one that theory gives for it, such as the prior for balanced accuracy.
FEW_IMAGES = 50
ONE_SIDED = ("sensitivity", "specificity", "ppv", "npv")

Objective = Callable[[np.ndarray], np.ndarray]


class Tuning(NamedTuple):
    calibration: np.ndarray  # for `recalibrated`
    rule: np.ndarray  # for `decide`


def decide(probabilities: np.ndarray, rule: np.ndarray, classes: Classes) -> np.ndarray:
    """`rule` holds cut points on the expected grade (for two classes, on the positive one's probability),
    or for unordered classes an offset for each log probability."""
    if not (np.isfinite(probabilities).all() and np.isfinite(rule).all()):
        raise DrLabError("A probability or threshold is not a finite number, so nothing can be decided from it.")
    return apply_rule(probabilities, rule, classes.severity if classes.ordered else None)


def objective_name(metrics: Metrics) -> str:
    metric = metrics.evaluation.metric
    return str(metric) if metric in metrics.of_decisions else "balanced_accuracy"


def check_evaluation(metrics: Metrics) -> None:
    evaluation, aim = metrics.evaluation, metrics.evaluation.decision
    for name in evaluation.score:
        metrics.check(name, "evaluation.score", also=("runtime",))
    if "score" in evaluation.score or list(evaluation.score) == ["runtime"]:
        raise DrLabError("evaluation.score must be a sum of other metrics, such as {sensitivity: 2, ppv: 1}.")
    metrics.check(str(evaluation.metric), "evaluation.metric")
    check_aim(metrics)
    about_positives = {
        "evaluation.decision": aim.sensitivity or aim.specificity or aim.cost_ratio,
        "evaluation.at_prevalence": evaluation.at_prevalence,
        "evaluation.per_patient": evaluation.per_patient,
    }
    for key in (key for key, is_set in about_positives.items() if is_set):
        metrics.check_has_positives(key)


def check_aim(metrics: Metrics) -> None:
    aim, classes, name = metrics.evaluation.decision, metrics.classes, objective_name(metrics)
    weights = metrics.evaluation.score if name == "score" else {name: 1}
    terms = {term: weight for term, weight in weights.items() if term in metrics.of_decisions}
    if not aim.cut_points and _is_one_sided(terms, metrics):
        what = f"evaluation.score: a sum of {', '.join(terms)}" if name == "score" else f"evaluation.metric: {name}"
        raise DrLabError(
            f"{what} alone is no objective, since one extreme threshold always wins it. Count both kinds of error, "
            "as balanced_accuracy, f1 or a score of {sensitivity: 2, specificity: 1} do, "
            "or hold the other side with evaluation.decision, such as {specificity: 0.9}."
        )
    if aim.cut_points and (not classes.ordered or len(aim.cut_points) != len(classes) - 1):
        raise DrLabError("evaluation.decision.cut_points needs ordered classes, and one cut between each two.")
    edges = np.count_nonzero(np.diff(classes.is_positive))
    if (aim.sensitivity or aim.specificity or aim.cost_ratio) and classes.ordinal and edges > 1:
        raise DrLabError("evaluation.decision needs the positive grades to lie at one end. Change data.positive.")


def _is_one_sided(terms: dict[str, float], metrics: Metrics) -> bool:
    """A rate rewards deciding some classes more often. Sensitivity and NPV reward those that they are about,
    specificity and PPV the others. It is no objective if some class is rewarded by all terms, or by none."""
    aim, classes, rewarded = metrics.evaluation.decision, metrics.classes, []
    fixed = {rate: 1.0 for rate in ONE_SIDED[:2] if getattr(aim, rate)}
    for term, weight in (*terms.items(), *fixed.items()):
        rate, bracket, scope = term.partition("[")
        rate = rate.removesuffix("_at_prevalence")
        if weight > 0 and (rate not in ONE_SIDED or (fixed and rate in ONE_SIDED[2:])):
            return False
        if weight and rate in ONE_SIDED:
            about = np.array(classes.names) == scope[:-1] if bracket else classes.is_positive
            rewarded.append(about if (rate in ("sensitivity", "npv")) == (weight > 0) else ~about)
    return not rewarded or bool(np.all(rewarded, 0).any() or not np.any(rewarded, 0).all())


def misses_allowed(patients: int, aim: Decision) -> int:
    """How many of so many positive patients a threshold may miss, and still reach the target with the confidence.

    The share of future positives that score under the k-th lowest has a beta distribution (Tong et al. 2018).
    """
    assert aim.sensitivity and aim.confidence
    ranks = np.arange(1, patients + 1)
    if not (count := int((betainc(ranks, patients + 1 - ranks, 1 - aim.sensitivity) >= aim.confidence).sum())):
        needed = math.ceil(math.log(1 - aim.confidence) / math.log(aim.sensitivity))
        most = math.floor(100 * (1 - aim.confidence) ** (1 / max(patients, 1))) / 100
        raise DrLabError(
            f"evaluation.decision: there are too few positives to promise a sensitivity of {aim.sensitivity:g} with "
            f"{aim.confidence:.0%} confidence. That needs {needed} positive patients to set the threshold on. There "
            f"are {patients}, who can promise {most:g} at most. Lower the target or the confidence, or add positives."
        )
    return count - 1


def tune(
    labels: np.ndarray,
    probabilities: np.ndarray,
    metrics: Metrics,
    groups: np.ndarray | None = None,
    start: np.ndarray | None = None,
) -> Tuning:
    """`groups` holds each image's patient. Without it, each image is taken for one.

    From the rule `start`, only the boundary between the positive classes and the others moves.
    """
    classes, aim, calibration = metrics.classes, metrics.evaluation.decision, fit_calibration(labels, probabilities)
    if aim.cut_points:
        return Tuning(calibration, np.array(aim.cut_points))
    targets = np.eye(len(classes))[labels]
    if not (aim.sensitivity or aim.specificity):  # a promised rate is counted on the true labels
        softening = 1 - (1 - LABEL_SOFTENING) * (rarest := targets.sum(0).min()) / (rarest + FEW_IMAGES)
        targets += softening * (recalibrated(probabilities, calibration) - targets)
    elif len(set(classes.is_positive[labels])) < 2:
        raise DrLabError("evaluation.decision: a target needs both positive and negative images to set a threshold on.")
    if aim.confidence:  # the bound needs independent cases, so each positive patient keeps one image
        positives = np.random.default_rng(0).permutation(np.flatnonzero(classes.is_positive[labels]))
        kept = positives if groups is None else positives[np.unique(groups[positives], return_index=True)[1]]
        targets[np.setdiff1d(positives, kept)] = 0
        aim = aim.model_copy(update={"sensitivity": 1 - misses_allowed(len(kept), aim) / len(kept)})
    if classes.ordered:
        cuts = _fit_cuts(probabilities, targets, classes, _objective(metrics, aim))
        if start is not None:
            edge = np.diff(classes.is_positive[np.argsort(classes.severity)]).argmax()
            cuts = np.concatenate([start[:edge].clip(max=cuts[edge]), cuts[[edge]], start[edge + 1 :].clip(cuts[edge])])
        return Tuning(calibration, cuts)
    # It also needs a score that was not fitted to these cases, so then the positive classes move only as one.
    moves = [classes.is_positive, *([] if aim.confidence or start is not None else np.eye(len(classes), dtype=bool))]
    offsets = np.zeros(len(classes)) if start is None else start
    return Tuning(calibration, _fit_offsets(log_of(probabilities), offsets, targets, moves, _objective(metrics, aim)))


def validation_score(
    labels: np.ndarray, probabilities: np.ndarray, metrics: Metrics, tuning: Tuning | None = None
) -> float:
    """What trials and variants are chosen by: the tuned `evaluation.metric`, signed so that higher is better."""
    tuned = decide(probabilities, (tuning or tune(labels, probabilities, metrics)).rule, metrics.classes)
    name = str(metrics.evaluation.metric)
    return float(np.nan_to_num(metric_of(name).sign * metrics.of(labels, probabilities, tuned, [name])[name], nan=-1e9))


def _objective(metrics: Metrics, aim: Decision) -> Objective:
    name = objective_name(metrics)

    def objective(confusion: np.ndarray) -> np.ndarray:
        metric = np.nan_to_num(metrics.of_confusion(confusion, [name])[name], nan=-1e3)
        if not (aim.sensitivity or aim.specificity or aim.cost_ratio):
            return metric
        table = two_by_two(confusion, metrics.classes.is_positive)
        sensitivity, specificity = metrics.of_confusion(confusion, ONE_SIDED[:2]).values()
        if aim.cost_ratio:
            gain = -(aim.cost_ratio * table[..., 1, 0] + table[..., 0, 1])
        else:
            fixed, other = (sensitivity, specificity) if aim.sensitivity else (specificity, sensitivity)
            gain = np.where(fixed >= (aim.sensitivity or aim.specificity or 0) - 1e-9, other, fixed - 2)
        return gain + 1e-9 * metric  # the metric settles the choices that the aim leaves open

    return objective


def _best_split(
    margin: np.ndarray, below: np.ndarray, above: np.ndarray, targets: np.ndarray, objective: Objective
) -> tuple[float, float]:
    """The threshold on `margin`, between each image's two possible decisions, with the best objective."""
    distinct = np.unique(margin)
    candidates = np.concatenate([[distinct[0] - 1e-6], (distinct[1:] + distinct[:-1]) / 2, [distinct[-1] + 1e-6]])
    if len(candidates) > MOST_CANDIDATES:
        candidates = candidates[np.linspace(0, len(candidates) - 1, MOST_CANDIDATES).round().astype(int)]
    count = targets.shape[1]
    changes = np.zeros((len(candidates), count, count))  # by decision, then truth
    drops_at = np.searchsorted(candidates, margin, "right")
    np.add.at(changes[0], above, targets)
    np.add.at(changes, (drops_at, above), -targets)
    np.add.at(changes, (drops_at, below), targets)
    values = objective(changes.cumsum(0).round(9).swapaxes(1, 2))
    tied = np.flatnonzero(values >= values.max() - 1e-13)
    return float(candidates[tied[len(tied) // 2]]), float(values.max())


def _fit_cuts(probabilities: np.ndarray, targets: np.ndarray, classes: Classes, objective: Objective) -> np.ndarray:
    """Coordinate ascent, from the cuts that give each grade its true share."""
    grade, class_at = probabilities @ classes.severity, np.argsort(classes.severity)
    cuts = np.quantile(grade, targets.mean(0)[class_at].cumsum()[:-1].clip(0, 1))
    for _ in range(SWEEPS):
        before = cuts.copy()
        for index in range(len(cuts)):
            others = np.delete(cuts, index)
            # A cut that passes its neighbours pushes them along.
            below = np.searchsorted(others[:index], grade, "right")
            above = index + 1 + np.searchsorted(others[index:], grade, "right")
            cut, _ = _best_split(grade, class_at[below], class_at[above], targets, objective)
            cuts = np.concatenate([np.minimum(others[:index], cut), [cut], np.maximum(others[index:], cut)])
        if len(cuts) == 1 or (cuts == before).all():
            break
    return cuts


def _fit_offsets(
    logs: np.ndarray, offsets: np.ndarray, targets: np.ndarray, moves: list[np.ndarray], objective: Objective
) -> np.ndarray:
    """Coordinate ascent. Each of `moves` marks some classes whose offsets move as one."""
    best = -np.inf
    for _ in range(SWEEPS):
        before = best
        for members in filter(np.any, moves):
            inside, outside = (np.where(side, logs + offsets, -np.inf) for side in (members, ~members))
            margin = inside.max(1) - outside.max(1)
            shift, best = _best_split(margin, outside.argmax(1), inside.argmax(1), targets, objective)
            offsets = offsets - shift * members
        if best <= before:
            break
    return offsets
