"""What the report says of each external set: whether the target held, and what failed if anything did."""

import numpy as np

from dr_lab.analysis.comparison import Arm, Comparison
from dr_lab.analysis.transfer import Interval, Transfer, transfer
from dr_lab.config.experiment import HELD_OUT
from dr_lab.reporting.display_names import number, span

RANKING = {
    "held": "The ranking holds",
    "unclear": "These images cannot tell whether the ranking holds",
    "failed": "The ranking is worse",
}
THRESHOLD = {
    "held": "The threshold carries over.",
    "unclear": "It is unclear whether the threshold carries over.",
    "failed": "The threshold does not carry over.",
}


def transfers(comparison: Comparison, arm: Arm) -> dict[str, Transfer]:
    """For each set, that of the folds' ensemble if there is one, since that is the model that predicts."""
    names = {name.partition(":")[0]: name for name in sorted(comparison.whole_sets) if arm in comparison.scores[name]}
    return {name: transfer(comparison, arm, name) for base, name in names.items() if base != HELD_OUT}


def _shown(interval: Interval) -> str:
    return f"{number(interval.value)} ({span(interval.low, interval.high)})"


def describe_transfer(found: Transfer, can_adapt: bool = True) -> list[str]:
    here, before = found.here, {name: number(x.value) for name, x in found.held_out.items()}
    if np.isnan(here["auc"].value):
        return ["That set lacks some class, so it cannot show whether the ranking or the threshold holds."]
    auc = f"{'AUC' if found.threshold else 'macro AUC'} goes from {before['auc']} to {_shown(here['auc'])}"
    ranking = f"{RANKING[found.ranking]}: the {auc}."
    if not found.threshold:
        return [ranking]
    sentences = [
        f"Its sensitivity there is {_shown(here['sensitivity'])} and its specificity {_shown(here['specificity'])}, "
        f"against {before['sensitivity']} and {before['specificity']} on the held-out images."
    ]
    is_missed = found.aim and round(here[found.aim[0]].value, 3) < found.aim[1]
    if found.aim:
        doubt = ", though that could be chance" * (found.target == "unclear")
        sentences.append(
            f"The target {found.aim[0]} of {found.aim[1]:g} was {'missed' if is_missed else 'met'}{doubt}."
        )
    sentences += [ranking, THRESHOLD[found.threshold]]
    if found.aim and is_missed:
        other = "specificity" if found.aim[0] == "sensitivity" else "sensitivity"
        sentences.append(
            f"One that met the target there would give a {other} of about {found.other_rate_at_target:.2f}."
        )
    if found.threshold == "failed" and can_adapt:
        limit = ", but no threshold can repair the ranking" * (found.ranking == "failed")
        sentences.append(f"The command dr-lab adapt can set a new threshold from a few local labels{limit}.")
    return sentences
