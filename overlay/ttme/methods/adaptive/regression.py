"""Online Bayesian logistic regression that compares only the children of one parent with each other."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

ENTRY_PRIOR_SD = 0.5  # of an entry's effect on the log-odds, around the mean of its kind
KIND_PRIOR_SD = 0.25  # of that mean, around 0
PARENT_PRIOR_SD = 2.0  # of a parent's log-odds, around the step's
MAX_NEWTON_ITERATIONS = 50

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Observation:
    """One candidate: the index of its parent in the step, the entries that it got, and a binary outcome."""

    parent_index: int
    entries: Collection[Hashable]
    is_success: bool


@dataclass
class SiblingRegression:
    """A Gaussian posterior over the entries' effects on the log-odds of an outcome.

    The entries of one kind share a latent mean, so a new entry's prior follows the evidence on the earlier ones.
    """

    keys: list[Hashable] = field(default_factory=list)  # kinds and entries
    mean: Array = field(default_factory=lambda: np.zeros(0))
    covariance: Array = field(default_factory=lambda: np.zeros((0, 0)))
    success_count: int = 0
    observation_count: int = 0

    @property
    def success_odds(self) -> float:
        return (self.success_count + 0.5) / (self.observation_count - self.success_count + 0.5)

    def add_entry(self, key: Hashable, kind: str) -> None:
        if kind not in self.keys:
            self._add_parameter(kind, np.zeros(len(self.keys)), KIND_PRIOR_SD)
        self._add_parameter(key, self._build_vector({kind: 1}), ENTRY_PRIOR_SD)

    def remove_entry(self, key: Hashable) -> None:
        indices = [index for index, other in enumerate(self.keys) if other != key]
        self.mean, self.covariance = self.mean[indices], self.covariance[np.ix_(indices, indices)]
        self.keys.remove(key)

    def get_moments(self, weights: Mapping[Any, float]) -> tuple[float, float]:
        """Return the posterior mean and variance of the sum of the entries' effects with `weights`."""
        vector = self._build_vector(weights)
        return float(vector @ self.mean), float(vector @ self.covariance @ vector)

    def update_posterior(self, observations: Sequence[Observation]) -> None:
        """Condition on one step's `observations` with Laplace's approximation, and marginalize out the parents."""
        outcomes = np.array([observation.is_success for observation in observations], dtype=float)
        self.success_count += int(outcomes.sum())
        self.observation_count += len(outcomes)
        parent_indices = np.array([observation.parent_index for observation in observations], dtype=int)
        # A parent whose children all have the same outcome says nothing about the differences between them.
        parents = [index for index in np.unique(parent_indices) if np.ptp(outcomes[parent_indices == index])]
        if not (parents and self.keys):
            return
        step_log_odds = np.log(outcomes.mean() / (1 - outcomes.mean()))
        membership = (parent_indices[:, None] == parents).astype(float)
        features = np.array([[key in row.entries for key in self.keys] for row in observations], dtype=float)
        # Centering keeps differences between parents and between steps out of the effects.
        features -= membership @ (membership.T @ features / membership.sum(axis=0)[:, None])
        rows, size = membership.any(axis=1), len(self.keys)
        prior_precision = np.eye(size + len(parents)) / PARENT_PRIOR_SD**2
        prior_precision[:size, :size] = np.linalg.inv(self.covariance)
        prior_mean = np.concatenate([self.mean, np.full(len(parents), step_log_odds)])
        design = np.hstack([features, membership])[rows]
        mode, precision = _find_mode(design, outcomes[rows], prior_mean, prior_precision)
        self.mean, self.covariance = mode[:size], np.linalg.inv(precision)[:size, :size]

    def _add_parameter(self, key: Hashable, loadings: Array, standard_deviation: float) -> None:
        """Add a parameter that equals `loadings` times the existing ones, plus independent noise."""
        column = self.covariance @ loadings
        variance = loadings @ column + standard_deviation**2
        self.covariance = np.block([[self.covariance, column[:, None]], [column, variance]])
        self.mean = np.append(self.mean, loadings @ self.mean)
        self.keys.append(key)

    def _build_vector(self, weights: Mapping[Any, float]) -> Array:
        return np.array([weights.get(key, 0) for key in self.keys], dtype=float)


def _find_mode(design: Array, outcomes: Array, prior_mean: Array, prior_precision: Array) -> tuple[Array, Array]:
    """Return the posterior's mode and its precision there, by Newton's method with a bounded step."""
    mode = prior_mean
    for _ in range(MAX_NEWTON_ITERATIONS):
        probabilities = (1 + np.tanh(design @ mode / 2)) / 2
        precision = prior_precision + design.T * (probabilities * (1 - probabilities)) @ design
        gradient = design.T @ (outcomes - probabilities) - prior_precision @ (mode - prior_mean)
        change = np.linalg.solve(precision, gradient)
        mode = mode + change / max(1, np.abs(change).max())
        if np.abs(change).max() < 1e-8:
            break
    return mode, precision
