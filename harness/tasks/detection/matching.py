"""Matching the boxes that a detector reports to the true objects, as COCO's evaluation does.

A detection is a row of x1, y1, x2, y2, class and score. A true object has a flag for a crowd in
place of the score. A crowd is no object to find, and a detection inside one is no error.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BOX = slice(0, 4)
CLASS = 4
SCORE = 5
"""The last column of a detection."""
CROWD = 5
"""The last column of a true object."""
LEAST_IOU = 0.5
"""A box must overlap an object this much to have found it, as for AP50."""


class Fate(IntEnum):
    """What became of an object, at the model's score threshold."""

    MISSED = 0
    OTHER_CLASS = 1
    FOUND = 2


class Matching(NamedTuple):
    scores: Array
    """For each object, the score of the detection that found it, or 0 if none did at any score."""
    is_false: Array
    """For each detection, whether it found no object and lies in no crowd of its class."""
    ious: Array
    """The overlap of each detection with each object."""
    is_in_a_crowd: Array


def match(detections: Array, truth: Array) -> Matching:
    """Give each detection, from the highest score down, the free object that it overlaps most.

    The matches above any threshold are therefore those of a model with that threshold. The
    detections must be sorted by falling score. Crowds are left out of the objects.
    """
    objects, crowds = truth[truth[:, CROWD] == 0], truth[truth[:, CROWD] != 0]
    shared, areas = _intersections(detections, objects), _areas(detections)[:, None]
    ious = shared / np.maximum(areas + _areas(objects) - shared, 1e-12)
    fitting = ious * (detections[:, None, CLASS] == objects[:, CLASS])
    scores, is_false = np.zeros(len(objects)), np.ones(len(detections), bool)
    for row in np.flatnonzero((fitting >= LEAST_IOU).any(1)):
        best = fitting[row].argmax()
        if fitting[row, best] >= LEAST_IOU:
            scores[best], is_false[row], fitting[:, best] = detections[row, SCORE], False, 0
    inside = _intersections(detections, crowds) >= LEAST_IOU * areas
    is_false &= ~(inside & (detections[:, None, CLASS] == crowds[:, CLASS])).any(1)
    return Matching(scores, is_false, ious, np.asarray(inside.any(1)))


def fates(detections: Array, matching: Matching, threshold: float) -> tuple[Array, int]:
    """Return each object's `Fate`, and the number of reported boxes that lie on no object."""
    is_error = (detections[:, SCORE] >= threshold) & matching.is_false
    overlaps = matching.ious[is_error] >= LEAST_IOU
    fate = np.where(overlaps.any(0), Fate.OTHER_CLASS, Fate.MISSED)
    fate[is_found(matching.scores, threshold)] = Fate.FOUND
    spurious = ~overlaps.any(1) & ~matching.is_in_a_crowd[is_error]
    return fate.astype(np.int8), int(spurious.sum())


def is_found(scores: Array, threshold: float) -> Array:
    return (scores >= threshold) & (scores > 0)


def _intersections(one: Array, other: Array) -> Array:
    lows = np.maximum(one[:, None, :2], other[:, :2])
    highs = np.minimum(one[:, None, 2:4], other[:, 2:4])
    return np.asarray((highs - lows).clip(0).prod(2))


def _areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:4] - boxes[:, :2]).clip(0).prod(1))
