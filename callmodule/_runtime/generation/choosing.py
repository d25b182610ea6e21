"""Choosing the next token from its logits."""

import numpy as np

from callmodule._core.dtypes import Array
from callmodule._core.sampling import Sampling
from callmodule.errors import CallModuleError


class Chooser:
    """Each token draws a waiting time, and the first to arrive wins.

    A change in the logits' last bits then matters only if the first two tie. With one draw against the running sum of
    the weights, it would matter at each of the sum's many steps.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else int(sampling.seed) % 2**64)

    def next(self, logits: Array) -> int:
        sampling, best = self._sampling, int(np.argmax(logits))
        if not np.isfinite(logits[best]):  # A NaN counts as the highest.
            raise CallModuleError(f"the model gave logits that are not finite: {logits[best]} for the token {best}")
        if not sampling.temperature:
            return best
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits.astype(np.float64) - float(logits[best])) / sampling.temperature)
        tokens, waits = self._kept(weights), self._random.standard_exponential(len(weights))
        return int(tokens[np.argmax(weights[tokens] / np.maximum(waits[tokens], 1e-300))])

    def _kept(self, weights: Array) -> Array:
        """Of the `top_k` likeliest, the fewest that have `top_p` of their weight. A tie goes to the lower id."""
        top_k, top_p, tokens = self._sampling.top_k, self._sampling.top_p, np.arange(len(weights))
        if top_k and top_k < len(weights):
            tokens = _likeliest_first(weights, np.partition(weights, -top_k)[-top_k])[:top_k]
        if top_p < 1:
            own, total = weights[tokens], weights[tokens].sum()
            # Those below this bound cannot be kept, and sorting them would take most of the time.
            tokens = tokens[_likeliest_first(own, min((1 - top_p) * total / len(own), 1))]
            tokens = tokens[: np.searchsorted(np.cumsum(weights[tokens]), top_p * total) + 1]
        return tokens


def _likeliest_first(weights: Array, least: float) -> Array:
    found = np.flatnonzero(weights >= least)
    return found[np.argsort(-weights[found], kind="stable")]
