import functools

import pytest


@pytest.fixture(autouse=True)
def _cache_dit_is_not_requested(monkeypatch):
    monkeypatch.delenv("VERIKERN_CACHE_DIT", raising=False)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """saved(kind) is the folder of a pipeline of one of `tiny_pipelines.KINDS`. Don't change it."""
    from tiny_pipelines import save

    return functools.cache(lambda kind: save(kind, tmp_path_factory.mktemp(kind)))
