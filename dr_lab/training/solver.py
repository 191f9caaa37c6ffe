"""Solves several linear heads at once, to convergence."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from dr_lab.base.errors import DrLabError
from dr_lab.strategies import Context, ImbalanceStrategy

# About the second derivative of a loss by a logit. It only preconditions, so it changes the speed and not the answer.
CURVATURE = 0.1
MOST_ITERATIONS = 300
Parameters = dict[str, Tensor]


@dataclass(frozen=True)
class Objective:
    """A strategy's loss on some weighted points."""

    strategy: ImbalanceStrategy
    context: Context
    points: dict[str, Any]  # `inputs`, `labels`, `weights`, and for mixup `partner_labels` and `partner_shares`

    def __call__(self, layer: nn.Module, parameters: Parameters) -> Tensor:
        logits = functional_call(layer, parameters, self.points["inputs"])
        losses = self.strategy.mixed_losses(logits, self.points, self.context)
        return (losses * self.points["weights"]).sum(dtype=torch.float64)


def solve(
    layer: nn.Module, objectives: list[Objective], penalty: float, starts: list[Parameters], variances: Tensor
) -> tuple[list[Parameters], int]:
    """The parameters of `layer` that minimise each objective plus the penalty, and the number of iterations.

    The inputs are uncorrelated, with these variances, so dividing each weight by the root of its curvature whitens
    the problem. The objectives are alike enough for one L-BFGS on their sum.
    """
    of_weights, of_biases = (CURVATURE * variances + penalty + 1e-6).rsqrt(), torch.tensor(CURVATURE).rsqrt()
    units = {name: of_weights if value.ndim > 1 else of_biases for name, value in starts[0].items()}
    whitened = [{name: (value / units[name]).requires_grad_() for name, value in start.items()} for start in starts]
    variables = [value for head in whitened for value in head.values()]
    optimizer = torch.optim.LBFGS(
        variables,
        max_iter=MOST_ITERATIONS,
        history_size=10,
        tolerance_grad=3e-5,
        tolerance_change=1e-8,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        total = torch.zeros((), dtype=torch.float64)
        for objective, head in zip(objectives, whitened, strict=True):
            parameters = {name: value * units[name] for name, value in head.items()}
            norm = sum(value.square().sum() for value in parameters.values() if value.ndim > 1)
            loss = objective(layer, parameters) + penalty / 2 * norm
            loss.backward()  # now, while this head's points are still in the processor's cache
            total += loss.detach()
        if not total.isfinite():
            raise DrLabError("The loss became NaN. If you wrote the strategy, check what it returns.")
        return total

    optimizer.step(closure)
    solutions = [{name: value.detach() * units[name] for name, value in head.items()} for head in whitened]
    return solutions, optimizer.state[variables[0]]["n_iter"]
