"""The checks and the schedule of `python -m benchmarks.device`."""

import os
import time
from pathlib import Path

import pytest

from benchmarks.device import checks, figures
from benchmarks.device.checks import Check
from benchmarks.device.schedule import Schedule
from benchmarks.device.steps import Step
from tests.support import KNOWN_DATA, digits, first, known_model, measure
from tests.verification.test_runs import small_network

pytestmark = pytest.mark.slow


def failed(found):
    return [check.subject for check in found if not check.holds]


def test_runs_agree_only_if_the_same_weights_leave_the_same_images():
    def run(attack="fgsm", model=None, eps=0.1):
        return measure(model or known_model(), KNOWN_DATA, attacks=attack, eps=eps).path

    strong, other = run(), known_model()
    other[1].bias.data += 1
    assert [check.holds for check in checks.agreement(strong, run())] == [True, True]
    assert failed(checks.agreement(run("noise"), strong)) == ["m: robust at 0.1"]
    with pytest.raises(ValueError, match="other weights"):
        checks.agreement(strong, run(model=other))
    with pytest.raises(ValueError, match="other images or budgets"):
        checks.agreement(strong, run(eps=0.2))


def test_a_false_certificate_and_an_idle_solver_fail(monkeypatch):
    def run(certify="solver:seconds=600"):
        data = first(digits(6)["test"], 12)
        return measure(small_network(), data, attacks="noise", eps=0.07, certify=certify).path

    def verify_all_unbroken(instance, *_):
        asked = instance.query.seconds > 100  # The control on broken images has less time.
        instance.result.verified[:, instance.row] = asked
        return float("inf")

    sound = run()
    assert not failed(checks.certificates(sound, sound))
    assert failed(checks.certificates(run("linear"), sound)) == ["Verified only by the solver"]
    monkeypatch.setattr("harness.verification.solver.Instance.attempt", verify_all_unbroken)
    assert failed(checks.certificates(run(), sound)) == ["Verified on one and broken on the other"]


@pytest.mark.parametrize(
    ("cases", "holds"),
    [("<testcase/>", True), ("<testcase/><testcase><skipped/></testcase>", False), ("", False)],
)
def test_a_skipped_test_is_no_pass(cases, holds):
    Path("tests.xml").write_text(f"<testsuite>{cases}</testsuite>")
    assert checks.tests(Path("tests.xml"))[0].holds is holds


@pytest.mark.parametrize("has_spare_cores", [False, True])
def test_only_a_step_that_has_ended_and_agrees_passes(has_spare_cores):
    def python(code):
        return ["timeit", "-n1", "-r1", code]

    fine, endless = python("print('a figure')"), python("import time; time.sleep(60)")
    steps = [
        Step("fine", 1, fine, fine, lambda: [Check("images", "", True)]),
        Step("differs", 1, fine, fine, lambda: [Check("images", "", False)]),
        Step("unreadable", 1, fine, check=lambda: checks.tests(Path("absent"))),
        Step("crashes", 1, python("1 / 0")),
        Step("crashes on the CPU", 1, fine, python("1 / 0")),
        Step("lacks weights", 1, fine, needs=Path("absent")),
        Step("endless", 0, endless),
        Step("endless on the CPU", 4, fine, endless),
    ]
    seen, started = [], time.monotonic()

    def write(outcomes):
        figures.write(Path(), "# Heading", outcomes)
        seen.append(Path("figures.md").read_text())

    outcomes = Schedule(3, os.environ, write, has_spare_cores).run(steps)
    verdicts = [outcome.verdict for outcome in outcomes]
    assert verdicts == ["passed", *["failed"] * 4, "skipped", "cut", "cut"]
    assert time.monotonic() - started < 30
    assert "passed" not in seen[0]
    assert "a figure" in seen[1]
    assert "unfinished" not in seen[-1]
    assert "ZeroDivisionError" in Path("log.txt").read_text()
