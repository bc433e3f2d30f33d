"""The commands that run on the device, and those that repeat their evaluation on the CPU.

The sizes and the shares of the time are our estimates, and have not been tried on a GPU.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.device import checks
from benchmarks.device.checks import Check

ROOT = Path(__file__).parents[2]
_NETWORK = ["--plugin", str(Path(__file__).with_name("network.py")), "--models", "two-conv"]
_MOST_TEST_WORKERS = 8


@dataclass(frozen=True)
class Setup:
    device: str
    dataset: str
    scratch: Path
    """The folder for the runs and the trained weights."""
    cores: int
    is_small: bool = False
    zoo: Path | None = None
    photos: Path | None = None


@dataclass(frozen=True)
class Step:
    name: str
    share: float
    """The step's weight when the time is shared out."""
    command: list[str]
    """The arguments of `python -m`."""
    reference: list[str] | None = None
    """The command that evaluates the same weights on the CPU."""
    check: Callable[[], list[Check]] = list
    needs: Path | None = None
    """A file that an earlier step must have written."""
    why_skipped: str = ""


def benchmarks(setup: Setup) -> dict[str, list[str]]:
    """Return the arguments of `python -m benchmarks` for each of its steps."""
    model = ["--zoo", str(setup.zoo), "--models", "wk17a"] if setup.zoo else ["--models", "kcn"]
    images = ["--images", "2" if setup.is_small else "100"]
    arguments = {
        "routing": ["--work", "routing"],
        "pgd": ["--work", "pgd", "fgsm", *model, *images],
        "standard": ["--work", "standard", *model, *images],
        "pass": ["--work", "pass"],
    }
    if setup.photos:
        few = ["--images", "1"] if setup.is_small else []
        arguments["photos"] = ["--work", "photos", "--photos", str(setup.photos), *few]
    return {name: [*rest, "--repeats", "1"] for name, rest in arguments.items()}


def steps(setup: Setup) -> Iterator[Step]:
    yield _tests(setup)
    yield _main_job(setup)
    yield _hardening(setup)
    yield _solver(setup)
    for name, arguments in benchmarks(setup).items():
        lacks_data = setup.dataset != "mnist" and "--models" in arguments
        why_skipped = "it needs MNIST" if lacks_data else ""
        share = 8 if name == "photos" else 2
        yield Step(f"benchmark {name}", share, ["benchmarks", *arguments], why_skipped=why_skipped)


def _tests(setup: Setup) -> Step:
    files = sorted(str(file.relative_to(ROOT)) for file in ROOT.glob("tests/*/test_devices.py"))
    results = setup.scratch / "tests.xml"
    command = ["pytest", "-q", "--tb=short", f"--junitxml={results}", *files]
    command += ["-m", "gpu"] if setup.device == "cuda" else ["-k", "simulated"]
    if (workers := min(setup.cores // 2, _MOST_TEST_WORKERS)) > 1:
        command += ["-n", str(workers)]
    return Step("tests", 4, command, check=partial(checks.tests, results))


def _main_job(setup: Setup) -> Step:
    size = "--quick --samples 8" if setup.is_small else "--epochs 3 --samples 200"
    # The CPU finds the weights that the device has trained in the cache.
    command = ["evaluate", "--models", "kcn", "capsnet", *size.split()]
    return _compared(setup, "main-job", 5, command, command, checks.agreement)


def _hardening(setup: Setup) -> Step:
    size = "--quick" if setup.is_small else "--epochs 2"
    shared = [*_NETWORK, "--eps", "0.1", "--samples", "20" if setup.is_small else "200"]
    command = ["harden", *shared, *size.split()]
    reference = ["evaluate", *shared, "--weights", str(_hardened(setup))]
    return _compared(setup, "harden", 3, command, reference, checks.hardening)


def _solver(setup: Setup) -> Step:
    samples, seconds = (10, 5) if setup.is_small else (50, 20)
    model = [*_NETWORK, "--weights", str(_hardened(setup)), "--eps", "0.08"]
    command = ["evaluate", *model, "--samples", str(samples)]
    command += ["--certify", f"solver:seconds={seconds}"]
    return _compared(setup, "solver", 3, command, command, checks.certificates, _hardened(setup))


def _hardened(setup: Setup) -> Path:
    return setup.scratch / "harden" / "device" / "hardened.safetensors"


def _compared(
    setup: Setup,
    name: str,
    share: float,
    command: list[str],
    reference: list[str],
    compare: Callable[[Path, Path], list[Check]],
    needs: Path | None = None,
) -> Step:
    def complete(arguments: list[str], device: str, out: Path) -> list[str]:
        common = ["--dataset", setup.dataset, "--device", device, "--out", str(out), "--debug"]
        return ["harness", *arguments, *common]

    folder = setup.scratch / name
    on_device, on_cpu = folder / "device", folder / "cpu"
    commands = complete(command, setup.device, on_device), complete(reference, "cpu", on_cpu)
    return Step(name, share, *commands, partial(compare, on_device, on_cpu), needs)
