"""Choosing a random forest's size on held-out calibration models."""

from typing import Any

import numpy as np
import numpy.typing as npt

TREE_COUNTS = (50, 100, 200)
DEPTHS = (1, 2, 3, 5)
VALIDATION_SHARE = 0.2


def tuned_forest(
    features: npt.NDArray[np.float64], labels: npt.NDArray[np.int64], seed: int
) -> Any:
    """Pick the smallest forest with the best accuracy on an 80/20 split, and refit it on all."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import train_test_split

    trees, depth = TREE_COUNTS[0], DEPTHS[0]
    if np.bincount(labels).min() >= 2:
        held_out = max(2, round(VALIDATION_SHARE * len(labels)))
        fitting, validation, fitting_labels, validation_labels = train_test_split(
            features, labels, test_size=held_out, stratify=labels, random_state=seed
        )
        best = -1.0
        for candidate_depth in DEPTHS:
            # A smaller forest with the same seed is this one's first trees.
            forest = RandomForestClassifier(
                max(TREE_COUNTS), max_depth=candidate_depth, random_state=seed
            ).fit(fitting, fitting_labels)
            votes = np.array([tree.predict_proba(validation)[:, 1] for tree in forest.estimators_])
            for count in TREE_COUNTS:
                accuracy = np.mean((votes[:count].mean(0) > 0.5) == validation_labels)
                if accuracy > best:
                    best, trees, depth = accuracy, count, candidate_depth
    return RandomForestClassifier(trees, max_depth=depth, random_state=seed).fit(features, labels)
