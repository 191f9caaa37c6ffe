"""Strategies that only set or correct the output layer."""

import numpy as np
from pydantic import Field

from dr_lab.strategies.parts import Context, Correction, Start, Weights, register


@register("prior_bias")
class PriorBias(Start):
    """Starts with the output's bias at the log prior."""

    raises_recall = False

    def bias(self, context: Context) -> np.ndarray:
        return np.log(context.prior)


@register("prior_shift")
class PriorShift(Correction):
    """Divides the finished model's probabilities by the prior."""

    tau: float = Field(1, ge=0)
    search = {"tau": (1, 0.5, 0.75)}

    def correct(self, head: Weights, context: Context) -> Weights:
        return head | {"offset": head["offset"] - self.tau * np.log(context.prior)}


@register("tau_norm")
class TauNorm(Correction):
    """Evens out the lengths of the classes' weight vectors, and drops the bias."""

    tau: float = Field(1, ge=0)
    search = {"tau": (1, 0.7, 0.4)}
    needs_linear_output = True

    def correct(self, head: Weights, context: Context) -> Weights:
        lengths = np.linalg.norm(head["output.weight"], axis=1, keepdims=True).clip(1e-12) ** self.tau
        # One common factor keeps the logits at their old scale; it changes no argmax.
        weight = head["output.weight"] / lengths * lengths.mean()
        return head | {"output.weight": weight, "output.bias": np.zeros(len(weight))}
