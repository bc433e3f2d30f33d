"""The main job from end to end: settings, training, attacks, analysis, reports."""

import tempfile
from datetime import datetime
from pathlib import Path

from harness.analysis.results import Results, analyse
from harness.core.errors import ModelError
from harness.core.storage import write_text
from harness.records.folder import RunFolder
from harness.reports.writing import write_reports
from harness.run.config import as_config
from harness.run.describe import new_manifest, require_same_run
from harness.run.plan import check_plan
from harness.run.runner import Runner
from harness.run.setup import Setup


def run(setup: Setup) -> Results:
    folder = collect(setup)
    setup.messenger.say("Writing the report")
    results = analyse(folder)
    write_reports(results)
    return results


def collect(setup: Setup) -> RunFolder:
    """Train, attack and store the records. Nothing is written until the input has been checked."""
    manifest = new_manifest(setup)
    if setup.objects.modules or setup.objects.data is not None:
        manifest.command = ""  # no command can name objects that lived in a Python program
    folder = RunFolder(setup.settings.out) if setup.settings.out else None
    if folder and (earlier := folder.earlier_manifest()) and folder.stems_by_key():
        require_same_run(earlier, manifest, folder.path)
    setup.build_models()
    check_plan(setup)
    _require_a_model(setup)
    folder = folder or _new_folder()
    with folder.locked():
        setup.messenger.say(f"Run folder: {folder.path} (--out {folder.path} resumes it)")

        def begin() -> None:
            folder.save_manifest(manifest)
            write_text(folder.path / "config.toml", as_config(manifest.settings))

        if not folder.stems_by_key():  # a finished run stays readable during training
            begin()
        setup.for_each_model(lambda subject, _: subject.train(setup.messenger))
        setup.for_each_model(lambda subject, arena: subject.examine(arena.protocol.threat))
        _require_a_model(setup)
        for surrogate in (arena.surrogate for arena in setup.arenas if arena.surrogate):
            if surrogate.diagnosis.hides_gradients:
                setup.note(f"The surrogate {surrogate.name} hides its gradients: transfer is weak.")
        begin()
        Runner(setup, folder, manifest).run()
        if not manifest.entries:
            raise ModelError("No model could be evaluated. --debug shows the traceback.")
        manifest.complete = True
        folder.save_manifest(manifest)
    return folder


def _require_a_model(setup: Setup) -> None:
    if not any(arena.subjects for arena in setup.arenas):
        raise ModelError(" ".join(["No model is left.", *(f["message"] for f in setup.failures)]))


def _new_folder() -> RunFolder:
    runs = Path("runs")
    runs.mkdir(exist_ok=True)
    path = runs / f"{datetime.now().astimezone():%Y%m%d-%H%M%S}"
    try:
        path.mkdir()
    except FileExistsError:
        path = Path(tempfile.mkdtemp(prefix=f"{path.name}-", dir=runs))
    return RunFolder(path)
