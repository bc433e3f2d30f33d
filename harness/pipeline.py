"""The main job from end to end: settings, training, attacks, analysis, reports."""

import tempfile
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path

from harness.analysis.results import Results, analyse
from harness.config.files import as_config
from harness.config.settings import Settings
from harness.core.errors import ModelError
from harness.core.storage import write_text
from harness.engine.describe import new_manifest, require_same_run
from harness.engine.items import check_plan
from harness.engine.runner import Runner
from harness.planning.setup import Objects, Setup
from harness.records.folder import RunFolder
from harness.reports.writing import write_reports
from harness.runtime import crashes
from harness.runtime.progress import Messenger


def run(
    settings: Settings, messenger: Messenger, objects: Objects | None = None, *, debug: bool = False
) -> Results:
    with RunFolder(settings.out).attempting() if settings.out else nullcontext():
        folder = collect(Setup(settings, messenger, objects, debug=debug))
    messenger.say("Writing the report")
    results = analyse(folder)
    write_reports(results)
    return results


def collect(setup: Setup) -> RunFolder:
    """Train, attack and store the records. Nothing is written until the input has been checked."""
    manifest = new_manifest(setup)
    if setup.objects.modules or setup.objects.data is not None:
        manifest.command = ""  # no command can name objects that lived in a Python program
    out = setup.settings.out or crashes.recall("out")
    folder = RunFolder(out) if out else None
    if folder:
        require_same_run(folder, manifest)
    setup.build_models()
    check_plan(setup)
    _require_a_model(setup)
    folder = folder or _new_folder()
    crashes.post("out", str(folder.path))
    with folder.locked():
        require_same_run(folder, manifest)  # another job may have filled it in the meantime
        setup.messenger.say(f"Run folder: {folder.path} (--out {folder.path} resumes it)")

        def begin() -> None:
            folder.save_manifest(manifest)
            write_text(folder.config_file, as_config(manifest.settings))

        if not folder.stems_by_key():  # a finished run stays readable during training
            begin()
        setup.train_models()
        setup.for_each_model(lambda subject, arena: subject.examine(arena.protocol.threat))
        _require_a_model(setup)
        for surrogate in (arena.surrogate for arena in setup.arenas if arena.surrogate):
            if surrogate.diagnosis.lacks_gradients:
                setup.note(f"The surrogate {surrogate.name} hides its gradients: transfer is weak.")
        begin()
        if setup.settings.fresh and not crashes.recall("fresh"):
            folder.start_afresh()
            crashes.post("fresh", "done")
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
