"""Loss against compute: L(C) = floor + excess · (C / C₀)^−exponent."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Values = NDArray[np.float64]

RESAMPLES = 1000
EXPONENTS = np.geomspace(0.005, 2, 1200)
PARAMETERS = 3


@dataclass(frozen=True)
class Laws:
    """Each field has the fit to the data first, and then a fit to each resample."""

    floor: Values
    excess: Values
    exponent: Values
    unit: float

    def loss(self, flops: float) -> Values:
        return np.asarray(self.floor + self.excess * (flops / self.unit) ** -self.exponent)

    def flops(self, loss: Values) -> Values:
        """Infinite for a loss that the law never reaches."""
        reached = (loss > self.floor) & (self.excess > 0)
        with np.errstate(all="ignore"):
            needed = self.unit * ((loss - self.floor) / self.excess) ** (-1 / self.exponent)
        return np.where(reached, needed, np.inf)


def fit(flops: ArrayLike, losses: ArrayLike, seed: int = 0) -> Laws:
    """Least squares, with a bootstrap of the residuals, which hold both noise and misfit."""
    compute, observed = np.asarray(flops, float), np.asarray(losses, float)
    unit, count = float(compute.min()), len(compute)
    best = _least_squares(compute, observed[None], unit)
    fitted = np.concatenate([best.loss(own) for own in compute])
    residuals = (observed - fitted) * np.sqrt(count / max(1, count - PARAMETERS))
    drawn = np.random.default_rng(seed).choice(residuals, (RESAMPLES, count))
    return _least_squares(compute, np.vstack([observed, fitted + drawn]), unit)


def _least_squares(flops: Values, losses: Values, unit: float) -> Laws:
    """losses: [fits, points]. For a given exponent the law is linear, so no start can mislead."""
    x = (flops / unit) ** -EXPONENTS[:, None]
    centred = x - x.mean(1, keepdims=True)
    excess = losses @ centred.T / (centred**2).sum(1)
    floor = losses.mean(1, keepdims=True) - excess * x.mean(1)
    # No loss is negative, so where the floor would be, the line goes through zero.
    excess = np.where(floor < 0, losses @ x.T / (x**2).sum(1), excess)
    floor = floor.clip(0)
    # At a least-squares solution, the larger this is, the smaller the error.
    explained = floor * losses.sum(1, keepdims=True) + excess * (losses @ x.T)
    rows, best = np.arange(len(losses)), explained.argmax(1)
    return Laws(floor[rows, best], excess[rows, best], EXPONENTS[best], unit)
