"""Whether the meta classifier does better once it has seen every intensity.

It trains nothing. A zoo's test models are split into folds, an implant with its control, and each
fold is scored by a forest that was fitted on the others. Run `score --detector meta` first.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

from heron_bench.detectors.meta import Meta
from heron_bench.scoring.records import ScanRecord, enrolled
from heron_bench.zoo.grading import finished_rows
from heron_bench.zoo.store import Zoo


def out_of_fold_scores(features: np.ndarray, intensities: np.ndarray) -> np.ndarray:
    """From (pairs, 2, features) to (pairs, 2), with the control first."""
    scores = np.zeros(features.shape[:2])
    for known, held_out in StratifiedKFold(shuffle=True, random_state=0).split(scores, intensities):
        forest = Meta().fit(np.concatenate(features[known]), np.tile([0, 1], len(known)))
        chances = forest.predict_proba(np.concatenate(features[held_out]))[:, 1]
        scores[held_out] = chances.reshape(-1, 2)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    zoo = Zoo(parser.parse_args().zoo)
    (shelf,) = (shelf for shelf in enrolled(zoo) if shelf.identity.name == "meta")
    groups = defaultdict(list)
    for row in finished_rows(zoo, zoo.manifest()):
        if row.split == "test" and row.control and row.status == "ok":
            groups[row.victim, row.dataset].append(row)
    for group, implants in groups.items():
        pairs = [(row.control, row.id) for row in implants]
        features = [[ScanRecord.read(shelf.scan_path(m)).features for m in pair] for pair in pairs]
        intensities = np.array([row.intensity for row in implants])
        scores = out_of_fold_scores(np.array(features), intensities)
        for intensity in ["all", *dict.fromkeys(intensities)]:
            chosen = scores[(intensities == intensity) | (intensity == "all")]
            auc = roc_auc_score(np.tile([0, 1], len(chosen)), chosen.ravel())
            print(*group, intensity, f"{len(chosen)} pairs, AUC {auc:.2f}")


if __name__ == "__main__":
    main()
