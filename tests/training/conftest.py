import pytest

from harness.training import loop


@pytest.fixture
def epochs(monkeypatch):
    """Counts the epochs that are trained, with an empty cache."""
    monkeypatch.setenv("HARNESS_CACHE", "cache")
    done, save = [], loop.save_checkpoint
    monkeypatch.setattr(loop, "save_checkpoint", lambda *a: (save(*a), done.append(len(a[3]))))
    return done
