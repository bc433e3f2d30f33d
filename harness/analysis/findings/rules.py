"""The table of all findings. A new finding needs a check, a rule here and a row in the docs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from harness.analysis.findings import attacks, certificates, detection, model, probe
from harness.analysis.findings.case import Case
from harness.analysis.next_steps import (
    Suggester,
    certify_by_smoothing,
    longer_late_searches,
    longer_searches,
    stronger_preset,
)
from harness.core.traits import Kind
from harness.records.manifest import Diagnosis


@dataclass(frozen=True)
class Rule:
    """One kind of finding. Its message is what a check observed, followed by what to do."""

    code: str
    severity: Literal["error", "warning", "info"]
    advice: str
    probe_check: Callable[[Diagnosis], str] = lambda _: ""
    run_check: Callable[[Case], Iterable[str]] = lambda _: ()
    next_step: Suggester = lambda *_: None
    """The function that suggests a command to follow the advice."""
    masking: bool = False
    """True if the finding is a sign of gradient masking."""
    once: bool = False
    """True if the finding is reported once for a model, however many attacks met the fault."""
    clean_only: bool = False
    """True if `run_check` reads only clean images, so that the finding belongs to no threat."""
    needs_attacker: bool = False
    """True if the finding applies only under adversarial threats."""
    expected_of_smoothing: bool = False
    """True if randomised smoothing causes this by design, so that a smoothed model is exempt."""
    any_task: bool = False
    """True if `run_check` also reads the records of tasks other than classification."""


_RULES = [
    # `records/completeness.py` detects failures, since a failed model may have no records.
    Rule("failed", "error", "Run it again with --debug to see any traceback."),
    Rule(
        "gradient-error",
        "warning",
        "Fix that, since attacks that need a gradient fail until then.",
        probe_check=probe.gradient_error,
        masking=True,
    ),
    Rule(
        "zero-gradient",
        "warning",
        "That is not robustness. Look for no_grad, detach, rounding or a saturated softmax in "
        "forward, or in training_loss if the attack maximises that. Wrap a step that has no "
        "gradient in harness.bpda.",
        probe_check=probe.zero_gradients,
        run_check=model.zero_gradients,
        any_task=True,
        masking=True,
        once=True,
    ),
    Rule(
        "coarse-outputs",
        "warning",
        "If the model has smoother scores, return those.",
        probe_check=probe.coarse_outputs,
        masking=True,
    ),
    Rule(
        "saturated-outputs",
        "warning",
        "Return the logits from before the saturating step.",
        probe_check=probe.saturated_outputs,
        masking=True,
    ),
    Rule(
        "nan-gradient",
        "warning",
        "Look for a root, logarithm or division at zero.",
        probe_check=probe.nan_gradients,
        run_check=model.nan_gradients,
        any_task=True,
        masking=True,
        once=True,
    ),
    Rule(
        "unbounded-survivors",
        "warning",
        "Do not quote the worst case as final, since it may be too high.",
        probe_check=probe.unbounded_survivors,
        next_step=longer_searches(Kind.QUERY),
        masking=True,
    ),
    Rule(
        "probabilities",
        "warning",
        "Return the scores before the softmax or sigmoid, which cannot saturate.",
        probe_check=probe.probabilities,
    ),
    Rule(
        "log-probabilities",
        "info",
        "Return the scores before the softmax, which cannot saturate.",
        probe_check=probe.log_probabilities,
    ),
    Rule(
        "large-logits",
        "info",
        "The losses used here are not affected; distrust other tools' figures, and check for a "
        "temperature.",
        probe_check=probe.large_logits,
    ),
    Rule(
        "random-output",
        "warning",
        "If that is not intended, look for dropout or noise in eval mode.",
        probe_check=probe.random_output,
        expected_of_smoothing=True,
    ),
    Rule(
        "batch-dependent",
        "warning",
        "Look for batch statistics or a reduction over the first axis.",
        probe_check=probe.batch_dependent,
    ),
    Rule("predict-differs", "warning", "Make them agree.", probe_check=probe.predict_differs),
    Rule(
        "nan-output",
        "warning",
        "Look for a division by zero or an overflow.",
        run_check=model.nan_outputs,
        once=True,
    ),
    Rule(
        "unknown-labels",
        "warning",
        "If it means one of the data's classes, return that name or number.",
        run_check=model.unknown_labels,
        once=True,
    ),
    Rule("nan-signal", "warning", "Make it finite.", run_check=model.nan_signals, once=True),
    Rule("over-budget", "warning", "Fix the attack.", run_check=attacks.over_budget, any_task=True),
    Rule(
        "not-converged",
        "warning",
        "Give it more steps or queries before you quote the worst case.",
        run_check=attacks.not_converged,
        next_step=longer_late_searches,
    ),
    Rule(
        "accuracy-rises",
        "warning",
        "Rely on the worst case.",
        run_check=attacks.accuracy_rises,
        next_step=stronger_preset,
        masking=True,
    ),
    Rule(
        "preprocessing",
        "warning",
        "If that is how it was trained, give those options.",
        run_check=model.other_input_fits_better,
        once=True,
        clean_only=True,
    ),
    Rule(
        "near-chance",
        "warning",
        "Check that the model got its trained weights (--weights), that it has its own "
        "normalisation (images arrive in [0, 1]), and that its class order is the data's.",
        run_check=model.near_chance,
        any_task=True,
        once=True,
        clean_only=True,
    ),
    Rule(
        "one-answer",
        "warning",
        "Check its normalisation.",
        run_check=model.one_answer,
        once=True,
        clean_only=True,
    ),
    Rule(
        "class-order",
        "warning",
        "The model may number its classes differently. State its order with --classes, or "
        "number the labels in that order.",
        run_check=model.class_order,
        once=True,
        clean_only=True,
    ),
    Rule(
        "black-box-beats-white-box",
        "warning",
        "The white-box gradients mislead, so rely on the worst case.",
        run_check=attacks.black_box_beats_white_box,
        any_task=True,
        next_step=longer_searches(Kind.QUERY),
        masking=True,
    ),
    Rule(
        "one-step-beats-many",
        "warning",
        "The model's gradients mislead, so rely on the worst case.",
        run_check=attacks.one_step_beats_many,
        next_step=longer_searches(Kind.QUERY),
        masking=True,
    ),
    Rule(
        "inner-scores-break-more",
        "warning",
        "The model masks its gradients. Distrust other tools' figures, and rely on the worst case.",
        run_check=attacks.inner_scores_break_more,
        masking=True,
    ),
    Rule(
        "flat-near-images",
        "warning",
        "The gradients near the images mislead, so rely on the worst case.",
        run_check=attacks.flat_near_images,
        next_step=longer_searches(Kind.ITERATIVE),
        masking=True,
    ),
    Rule(
        "queries-break-more",
        "warning",
        "The gradients mislead on some images, so rely on the worst case.",
        run_check=attacks.queries_break_more,
        next_step=longer_searches(Kind.QUERY),
        masking=True,
    ),
    Rule(
        "upper-bound",
        "info",
        "Do not quote it as a final result.",
        run_check=attacks.upper_bound,
        any_task=True,
        next_step=stronger_preset,
        needs_attacker=True,
    ),
    Rule(
        "black-box",
        "info",
        "If an attacker could get its weights, evaluate the model with those too.",
        run_check=attacks.black_box,
        once=True,
        needs_attacker=True,
    ),
    Rule(
        "few-queries",
        "warning",
        "Raise the limit, or give fewer --samples or budgets.",
        run_check=attacks.few_queries,
        once=True,
        needs_attacker=True,
    ),
    Rule(
        "few-images",
        "warning",
        "To go on, repeat the command with this run's folder as --out.",
        run_check=attacks.few_images,
        any_task=True,
        once=True,
        clean_only=True,
    ),
    Rule(
        "small-audit",
        "warning",
        "To go on, repeat the command with this run's folder as --out.",
        run_check=attacks.small_audit,
        any_task=True,
        once=True,
        needs_attacker=True,
    ),
    Rule(
        "not-certified",
        "warning",
        "Rely on the attacks' results, which this does not affect.",
        run_check=certificates.not_certified,
        next_step=certify_by_smoothing,
        once=True,
        needs_attacker=True,
    ),
    Rule(
        "certificate-conflict",
        "warning",
        "Both rest on random draws, so a few are expected. Give more votes (--draws 2000) to make "
        "the attacks' verdicts more reliable.",
        run_check=certificates.conflict,
    ),
    Rule(
        "beyond-smoothing",
        "info",
        "Raise sigma or draws, as in smoothing:sigma=1,draws=10000.",
        run_check=certificates.beyond_smoothing,
    ),
    Rule(
        "weak-detector",
        "info",
        "Do not count it as a defence on this evidence.",
        run_check=detection.weak_detector,
    ),
    Rule(
        "flat-signal",
        "warning",
        "Compute it with differentiable operations.",
        run_check=detection.flat_signal,
    ),
    Rule(
        "detector-evaded",
        "info",
        "Do not rely on it at that budget.",
        run_check=detection.detector_evaded,
    ),
    Rule(
        "detector-unchallenged",
        "info",
        "Do not count it as a defence until an adaptive attack has tried it.",
        run_check=detection.detector_unchallenged,
        next_step=stronger_preset,
        needs_attacker=True,
    ),
]
RULES = {rule.code: rule for rule in _RULES}
MASKING = tuple(rule.code for rule in _RULES if rule.masking)
