"""Uncertainty, where the questions about one image are not independent and every training run is a draw of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from cibext.vqa._data.names import scene_of
from cibext.vqa._data.records import Question

ALPHA = 0.05


def images_of(questions: Sequence[Question]) -> np.ndarray:
    """A number for each question's image."""
    return np.unique(list(map(scene_of, questions)), return_inverse=True)[1]


def _jackknife(scores: np.ndarray, images: np.ndarray) -> np.ndarray:
    """[runs, G]: how a run's mean moves without each image, scaled so that its variance is a row's sum of squares."""
    sizes, sums = np.bincount(images), np.stack([np.bincount(images, row) for row in scores])
    means = (sums.sum(1, keepdims=True) - sums) / (sizes.sum() - sizes)
    return (means - means.mean(1, keepdims=True)) * np.sqrt(1 - 1 / len(sizes))


def accuracy(scores: np.ndarray, images: np.ndarray) -> dict[str, Any]:
    """The mean of `scores` (0 to 1) in percent, with Korn and Graubard's 95% interval.

    That is Clopper and Pearson's, for as many independent questions as would vary as much as these images do. Few
    right answers say little of that, so the upper limit is never below the one for none at all, and likewise for wrong.
    """
    images = np.unique(images, return_inverse=True)[1]
    mean, count = float(scores.mean()), images.max() + 1
    low, high = 0.0, 1.0
    if count > 1:
        variance = np.square(_jackknife(scores[None], images)).sum()
        few = (stats.t.isf(ALPHA / 2, len(scores) - 1) / stats.t.isf(ALPHA / 2, count - 1)) ** 2
        size = few * min(len(scores), mean * (1 - mean) / max(variance, 1e-30))
        right, wrong, unseen = size * mean, size * (1 - mean), (ALPHA / 2) ** (1 / (few * count))
        low = min(stats.beta.ppf(ALPHA / 2, right, wrong + 1), unseen) if right else unseen * mean
        high = max(stats.beta.isf(ALPHA / 2, right + 1, wrong), 1 - unseen) if wrong else 1 - unseen * (1 - mean)
    return {"accuracy": 100 * mean, "interval": [100 * float(low), 100 * float(high)]}


def difference(baseline: np.ndarray, other: np.ndarray, images: np.ndarray, *, paired: bool = False) -> dict[str, Any]:
    """`other` minus `baseline` in points, each [runs, questions], with a 95% interval and a two-sided p-value.

    A jackknife leaves out each image and each run. The variance is V_images + max(0, V_runs − V_both), where V_both,
    from answers that change from run to run by chance, is part of each. Student's t has Satterthwaite's degrees of
    freedom. `paired` runs share their seeds, in order. A side with one run is taken to vary as the other's runs do.
    """
    baseline, other = np.atleast_2d(baseline, other)
    images = np.unique(images, return_inverse=True)[1]
    gaps, count = other.mean(0) - baseline.mean(0), images.max() + 1
    mean = float(gaps.mean())
    if count < 2:
        return {"difference": 100 * mean, "interval": [-100.0, 100.0], "p_value": 1.0}
    by_images = np.square(_jackknife(gaps[None], images)).sum()
    sides = [other - baseline] if paired else [baseline, other]
    excess, wobble = 0.0, by_images**2 / (count - 1)
    for side in (side for side in sides if len(side) > 1):
        share = sum(1 / len(each) for each in sides if each is side or len(each) == 1)
        by_runs = share * side.mean(1).var(ddof=1)
        excess += by_runs - share * _jackknife(side, images).var(0, ddof=1).sum()
        wobble += by_runs**2 / (len(side) - 1)
    variance = by_images + max(0.0, excess)
    p_value, half = 0.0, 0.0
    if variance > 1e-24:
        t = stats.t(max(1, variance**2 / wobble), scale=np.sqrt(variance))
        p_value, half = 2 * t.sf(abs(mean)), t.isf(ALPHA / 2)
    # If only k images differ, all of them go one way by chance once in 2^(k − 1).
    floor = 0.5 ** (int((abs(np.bincount(images, gaps)) > 1e-9).sum()) - 1)
    # Up to this share of all images may be of a kind that none of these is: one that differs, or goes the other way.
    unseen = 1 - (ALPHA / 2) ** (1 / count)
    half = max(half, abs(mean), unseen) if floor > ALPHA else max(half, 2 * unseen * abs(mean))
    interval = [100 * float(np.clip(mean + side * half, -1, 1)) for side in (-1, 1)]
    return {"difference": 100 * mean, "interval": interval, "p_value": float(min(1, max(p_value, floor)))}


def holm(p_values: Mapping[str, float]) -> dict[str, float]:
    """Adjusted, so that the chance of any false alarm among them is that of one test."""
    adjusted, largest = {}, 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        adjusted[name] = largest = min(1.0, max(largest, (len(p_values) - rank) * p_values[name]))
    return adjusted
