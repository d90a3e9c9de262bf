"""A quality classifier: logistic regression on hashed words and pairs, as in fastText."""

from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np
from numpy.typing import NDArray

from k3.config.data import QualityConfig
from k3.data.clean.repair import repaired
from k3.data.clean.words import Words
from k3.data.read.documents import source_documents
from k3.data.read.records import whole
from k3.errors import UserError

BITS = 20
EXAMPLES = (10, 50_000)
"""The fewest of each kind, and the most that are read."""
EVERY = 5
"""One example in so many is first held out, to measure the accuracy."""


@dataclass(frozen=True)
class Classifier:
    weights: NDArray[np.float32]
    bias: float
    accuracy: float
    """The mean of the two kinds' held-out accuracies."""

    def probability(self, words: Words) -> float:
        features = _features(words)
        logit = self.weights[features].sum() / np.sqrt(max(1, len(features))) + self.bias
        return float(0.5 + 0.5 * np.tanh(logit / 2))

    @classmethod
    def train(cls, config: QualityConfig) -> Self:
        from scipy.sparse import csr_array
        from sklearn.linear_model import LogisticRegression
        from sklearn.metrics import balanced_accuracy_score

        good, bad = _examples(config.good), _examples(config.bad)
        sizes = np.array([len(features) for features in good + bad])
        values = np.repeat(np.maximum(1, sizes) ** -0.5, sizes)
        # Columns that no example has would only slow the solver down.
        used, columns = np.unique(np.concatenate(good + bad), return_inverse=True)
        starts = np.cumsum([0, *sizes])
        x = csr_array((values, columns.astype(np.int32), starts.astype(np.int32)))
        y, held = np.arange(len(sizes)) < len(good), np.arange(len(sizes)) % EVERY == 0
        model = LogisticRegression(
            C=30, class_weight="balanced", solver="liblinear", random_state=0
        )
        guesses = model.fit(x[~held], y[~held]).predict_proba(x[held])[:, 1] >= config.threshold
        weights = np.zeros(2**BITS, np.float32)
        weights[used] = model.fit(x, y).coef_[0]
        accuracy = float(balanced_accuracy_score(y[held], guesses))
        return cls(weights, float(model.intercept_[0]), accuracy)


def _features(words: Words) -> NDArray[np.int32]:
    grams = np.concatenate([words.grams(1), words.grams(2)])
    return np.unique((grams >> np.uint64(64 - BITS)).astype(np.int32))


def _examples(source: str) -> list[NDArray[np.int32]]:
    texts = (document.text for document in whole(source_documents(source), source))
    found = [_features(Words(repaired(t))) for t in islice(filter(str.strip, texts), EXAMPLES[1])]
    if len(found) < EXAMPLES[0]:
        raise UserError(f"{source}: {len(found)} examples of quality; give at least {EXAMPLES[0]}")
    return found
