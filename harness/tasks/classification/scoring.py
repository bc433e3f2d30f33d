"""A classifier's figure is its accuracy, which needs no more than its labels and predictions."""

from harness.core.scoring import Scoring


class ClassificationScoring(Scoring):
    has_one_class = True
    unit = "image"
    measure = "accuracy"
    goal = "predict any wrong class"
    rule = "An image is robust if it is correct under every attack."


SCORING = ClassificationScoring()
