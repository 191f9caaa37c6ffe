"""The sentences that a report opens with: what to do and how sure that is; and then the details behind it."""

import shlex

import numpy as np
import pandas as pd

from dr_lab.analysis.comparison import ARM, Arm, Comparison
from dr_lab.analysis.registry import metric_of
from dr_lab.analysis.statistics import MULTIPLES
from dr_lab.config.experiment import BASELINE, HELD_OUT, TEST
from dr_lab.reporting.display_names import (
    arm_name,
    backbone_name,
    baseline_name,
    capitalised,
    listed,
    metric_name,
    number,
    set_name,
    span,
    strategy_name,
    thresholds_name,
)
from dr_lab.reporting.other_sets import describe_transfer, transfers

SIDE_EFFECTS = ("auc", "sensitivity", "specificity", "ppv", "log_loss")


def recommendation(comparison: Comparison) -> list[str]:
    """The first sentence says what to do."""
    if not (chosen := comparison.recommended()):
        return ["There is no recommendation yet, because the cells of plain training are not all done."]
    name, metric = arm_name(chosen, comparison), _title(comparison)
    row = comparison.rows_of(comparison.summary, chosen).loc[comparison.question.metric]
    if np.isnan(row.value):
        return [
            f"There is no recommendation, because the held-out {metric} is undefined.",
            "That happens when a fold has no image of some class. Choose another metric in evaluation.metric.",
        ]
    advice = f"Use {name} with {thresholds_name(comparison.metrics)}."
    score = f"On the held-out images, the {metric} of {name} is {with_interval(row)}."
    certainty = _why_plain_training if chosen.strategy == BASELINE else _why_strategy
    is_control = comparison.question.controls.get(chosen.strategy) == chosen.strategy
    learner = ["It does not correct imbalance, but is simply a better learner here."] * is_control
    return [advice, *certainty(comparison, chosen), *learner, score, *_against_backbones(comparison, chosen)]


def details(comparison: Comparison) -> list[str]:
    chosen = comparison.recommended()
    if not chosen or np.isnan(comparison.scores[HELD_OUT][chosen].value(comparison.question.metric)):
        return []
    paragraphs = [
        verdict_lists(comparison),
        to_settle(comparison),
        _controls(comparison, chosen),
        _highest(comparison, chosen),
        _side_effects(comparison, chosen),
        _effect_of_tuning(comparison, chosen._replace(strategy=BASELINE)),
    ]
    return [" ".join(sentences) for sentences in paragraphs if sentences] + on_other_sets(comparison, chosen)


def _title(comparison: Comparison) -> str:
    return metric_name(comparison.question.metric, comparison.metrics)


def with_interval(row: pd.Series) -> str:
    return f"{number(row.value)} (95% confidence interval {span(row.low, row.high)})"


def difference_of(row: pd.Series) -> str:
    return f"{number(row.difference, True)} (interval {span(row.low, row.high, True)})"


def primary_verdicts(comparison: Comparison) -> pd.DataFrame:
    return comparison.verdicts[comparison.verdicts.family == "primary"]


def _why_plain_training(comparison: Comparison, chosen: Arm) -> list[str]:
    rivals = primary_verdicts(comparison).loc[lambda table: table.backbone == chosen.backbone].set_index("strategy")
    if rivals.empty:
        return ["No strategy was compared with it."]
    names, margin = list(map(strategy_name, rivals.index)), comparison.question.evaluation.margin
    found = f"None of the {len(names)} strategies is" if len(names) > 1 else f"The one strategy, {names[0]}, is not"
    sign = metric_of(comparison.question.metric).sign
    gains = rivals.high if sign > 0 else -rivals.low  # the most that each could gain
    if not comparison.scores[HELD_OUT][chosen].estimates["tuned"].shows_training_noise:
        certainty = (
            "No verdict can be given, because one split with one seed cannot show how much two trainings differ by "
            "chance. Add seeds to evaluation.seeds, or use cross-validation."
        )
    elif gains.isna().any():
        certainty = "This answer is not certain, because there are too few patients for confidence intervals."
    elif gains.max() <= margin:
        certainty = f"This answer is firm: the data rule out a gain of more than {margin:g} in {_title(comparison)}."
    else:
        open_rivals = rivals[gains > margin]
        promising = (sign * open_rivals.difference).idxmax()
        which = f"for {'each' if len(open_rivals) == len(rivals) else len(open_rivals)} of them, " * (len(rivals) > 1)
        certainty = (
            f"This answer is not certain: {which}the data cannot rule out a gain of more than {margin:g} in "
            f"{_title(comparison)}. "
        )
        if round(sign * (row := rivals.loc[promising]).difference, 3) > 0:
            certainty += f"The most promising is {strategy_name(promising)}, whose" if len(rivals) > 1 else "Its"
            certainty += f" difference from plain training is {difference_of(row)}."
        else:
            certainty += "None scored higher than plain training, however."
    enough = " by enough to matter" if (rivals.verdict == "better").any() else ""
    return [f"{found} shown to beat it{enough}.", certainty]


def _why_strategy(comparison: Comparison, chosen: Arm) -> list[str]:
    row, count = (
        comparison.rows_of(comparison.verdicts, chosen).loc[comparison.question.metric],
        len(primary_verdicts(comparison)),
    )
    allowance = f", even allowing for the {count} comparisons that were made" if count > 1 else ""
    sentences = [f"It beats plain training{allowance}: the difference in {_title(comparison)} is {difference_of(row)}."]
    others = [arm for arm in comparison.ranking() if arm not in (chosen, chosen._replace(strategy=BASELINE))]
    if level := [arm_name(arm, comparison) for arm in others if not comparison.beats(chosen, arm)]:
        return [*sentences, f"It is not shown to beat {listed(level)}."]
    return sentences + ["It also beats every other line of the table, so it is the best."] * bool(others)


def _against_backbones(comparison: Comparison, chosen: Arm) -> list[str]:
    pairs, question = comparison.backbones, comparison.question
    pairs = pairs[(pairs.variant == question.variant) & (pairs.set == HELD_OUT) & (pairs.decision == "tuned")]
    pairs = pairs[pairs.metric == question.metric]
    beaten = {*pairs.against[(pairs.backbone == chosen.backbone) & (pairs.verdict == "better")]}
    beaten |= {*pairs.backbone[(pairs.against == chosen.backbone) & (pairs.verdict == "worse")]}
    others = sorted({*pairs.backbone, *pairs.against} - {chosen.backbone})
    clauses = [
        f"{words} {listed(list(map(backbone_name, names)))}"
        for words, names in (("beats", sorted(beaten)), ("is not shown to beat", sorted({*others} - beaten)))
        if names
    ]
    return [f"Under plain training, {backbone_name(chosen.backbone)} {', but '.join(clauses)}."] if clauses else []


def verdict_lists(comparison: Comparison) -> list[str]:
    baseline = baseline_name(comparison.question)
    labels = {
        "better": f"Better than {baseline}",
        "worse": f"Worse than {baseline}",
        "equivalent": f"Equivalent to {baseline}, to within {comparison.question.evaluation.margin:g}",
        "undecided": "Undecided, because the data show neither a difference nor equivalence",
    }
    primary = primary_verdicts(comparison)
    arms = {verdict: list(map(Arm._make, primary[primary.verdict == verdict][ARM].to_numpy())) for verdict in labels}
    return [f"{labels[x]}: {listed([arm_name(arm, comparison) for arm in arms[x]])}." for x in labels if arms[x]]


def to_settle(comparison: Comparison) -> list[str]:
    """For the undecided strategies together. verdicts.csv has each one's figures."""
    undecided = primary_verdicts(comparison).dropna(subset="detectable")
    if undecided.empty:
        return []
    kind = "models" if comparison.question.of_given_models else "strategies"
    typical = f"For the undecided {kind}, this study could typically" if len(undecided) > 1 else "This study could"
    sentences = [f"{typical} detect a difference of {number(undecided.detectable.median())}, four times in five."]
    patients, seeds = (undecided[f"times_the_{x}"].fillna(np.inf).quantile(0.5, "lower") for x in ("patients", "seeds"))
    amount = f"about {patients:g}" if np.isfinite(patients) else f"over {MULTIPLES[-1]:g}"
    which = "half of them" if len(undecided) > 1 else "it"
    sentences.append(f"To settle {which} would take {amount} times as many patients")
    if comparison.question.of_given_models:
        return [sentences[0], f"{sentences[1]}."]
    if np.isfinite(seeds):
        count = np.ceil(seeds * len(comparison.question.evaluation.seeds))
        return [sentences[0], f"{sentences[1]}, or about {count:g} seeds."]
    return [sentences[0], f"{sentences[1]}, and more seeds alone would not do it."]


def _controls(comparison: Comparison, chosen: Arm) -> list[str]:
    """Tells a better learner from a better answer to imbalance."""
    scores, controls = comparison.scores[HELD_OUT], comparison.question.controls
    arms = {name: chosen._replace(strategy=name) for name in controls if chosen._replace(strategy=name) in scores}
    if not (learners := [strategy_name(name) for name in arms if controls[name] == name]):
        return []
    verb = "changes" if len(learners) == 1 else "change"
    sentences = [f"{capitalised(listed(learners))} {verb} the learner without correcting imbalance."]
    if built_on := [name for name in arms if controls[name] != name and controls[name] in arms]:
        rows = comparison.between([(scores[arms[x]], "tuned", scores[arms[controls[x]]], "tuned") for x in built_on])
        effects = [
            f"{strategy_name(name)} against {strategy_name(controls[name])}, {difference_of(row)}, {row.verdict}"
            for name, (_, row) in zip(built_on, rows.iterrows(), strict=True)
        ]
        sentences.append(
            f"Against the controls, the exploratory differences in {_title(comparison)} are: {'; '.join(effects)}."
        )
    return sentences


def _highest(comparison: Comparison, chosen: Arm) -> list[str]:
    """Why the first line of the table is not recommended, if it is not."""
    if (top := comparison.ranking()[0]) == chosen:
        return []
    verdicts, metric = comparison.rows_of(comparison.verdicts, top), comparison.question.metric
    lead = "it could not be compared with plain training"
    if metric in verdicts.index:
        row = verdicts.loc[metric]
        lead = "it ties with plain training to three decimals"
        if round(row.difference, 3):
            doubt = "is too small to matter" if row.verdict == "better" else "could be chance"
            lead = f"its difference from plain training, {difference_of(row)}, {doubt}"
    options = ["--strategy", chosen.strategy, *(["--backbone", chosen.backbone] * (top.backbone != chosen.backbone))]
    return [
        f"The first line of the table is {arm_name(top, comparison)}, but {lead}.",
        f"The command `dr-lab predict` takes that first line unless you add `{shlex.join(options)}`.",
    ]


def _side_effects(comparison: Comparison, chosen: Arm) -> list[str]:
    """Of the recommended strategy, or else of the one that came nearest."""
    rivals = (arm for arm in comparison.ranking() if arm.strategy != BASELINE and arm.backbone == chosen.backbone)
    if not (arm := chosen if chosen.strategy != BASELINE else next(rivals, None)):
        return []
    rows, metrics = comparison.rows_of(comparison.verdicts, arm), comparison.metrics
    worse = [
        f"{metric_name(metric, metrics)} ({number(rows.difference[metric], True)})"
        for metric in map(metrics.rate, SIDE_EFFECTS)
        if rows.verdict[metric] == "worse" and metric != comparison.question.metric
    ]
    name = (
        arm_name(arm, comparison) if arm == chosen else f"the highest-scoring strategy, {strategy_name(arm.strategy)},"
    )
    return [f"In exploratory comparisons, {name} does worse than plain training on {listed(worse)}."] if worse else []


def _effect_of_tuning(comparison: Comparison, baseline: Arm) -> list[str]:
    """Whether tuning alone gives what the strategies give without it."""
    scores, metric = comparison.scores[HELD_OUT], comparison.question.metric
    if metric not in comparison.metrics.of_decisions:
        return []
    plain = scores[baseline]
    row = comparison.between([(plain, "tuned", plain, "argmax")]).iloc[0]
    sentences = [
        f"Untuned, the {_title(comparison)} of plain training is {number(plain.value(metric, 'argmax'))}.",
        f"With {thresholds_name(comparison.metrics)} it is {number(plain.value(metric))}, "
        f"a difference of {difference_of(row)}.",
    ]
    effects = [
        f"{metric_name(rate, plain.metrics)} from {number(plain.value(rate, 'argmax'))} to {number(plain.value(rate))}"
        for rate in map(plain.metrics.rate, ("sensitivity", "specificity", "ppv"))
    ]
    sentences.append(f"That moves its {listed(effects)}.")
    if rivals := [
        arm for arm in comparison.ranking() if arm.strategy != BASELINE and arm.backbone == baseline.backbone
    ]:
        top = max(rivals, key=lambda arm: np.nan_to_num(scores[arm].value(metric, "argmax"), nan=-np.inf))
        reached = number(scores[top].value(metric, "argmax"))
        sentences.append(f"The highest untuned score of any strategy is {reached}, with {strategy_name(top.strategy)}.")
    return sentences


def on_other_sets(comparison: Comparison, chosen: Arm) -> list[str]:
    """A paragraph for each set."""
    metric, paragraphs = comparison.question.metric, []
    for name, found in transfers(comparison, chosen).items():
        rows, arm = comparison.rows_of(comparison.summary, chosen, name), arm_name(chosen, comparison)
        arm = "the model " * comparison.question.of_given_models + arm
        first = f"{capitalised(arm)} was also scored on {set_name(name)}."
        if metric in rows.index:
            title, row = metric_name(metric, comparison.scores[name][chosen].metrics), rows.loc[metric]
            score = f"{number(row.value)} ({span(row.low, row.high)})"
            first = f"{capitalised(arm)} reaches {score} in {title} on {set_name(name)}."
        can_adapt = not comparison.question.of_given_models and name.partition(":")[0] != TEST
        paragraphs.append(" ".join([first, *describe_transfer(found, can_adapt)]))
    return paragraphs


def definitions(comparison: Comparison) -> list[str]:
    """The terms that this report's numbers depend on."""
    metrics = comparison.metrics
    sentences = [
        "Plain training uses no imbalance strategy.",
        "Untuned means that each image gets its most probable class. Tuned means that "
        + (
            "the given cut points decide."
            if metrics.evaluation.decision.cut_points
            else "the thresholds were chosen on validation images, and never on the held-out ones."
        ),
    ]
    return sentences + metric_definitions(comparison)


def metric_definitions(comparison: Comparison) -> list[str]:
    metrics, sentences = comparison.metrics, []
    if metrics.is_macro("auc"):
        sentences.append("Macro AUC is the mean of the AUCs of each class against the rest.")
        sentences += ["Where positive AUC is given, it is that of the positive classes against the rest."] * bool(
            metrics.classes.positive
        )
    return sentences + score_definition(comparison)


def score_definition(comparison: Comparison) -> list[str]:
    weights = comparison.question.evaluation.score
    terms = " + ".join(f"{weight:g} × {metric_name(name, comparison.metrics)}" for name, weight in weights.items())
    return [f"The custom score is {terms.replace('+ -', '− ')}."] if terms else []
