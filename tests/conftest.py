import os

# Workers outnumber the cores that are left for OpenMP, so its threads must sleep and not spin.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import functools
import importlib
import signal

import pytest
import torch

# Triton reads this when it is first imported, which another library may do.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

_notices = importlib.import_module("verikern.registry.notices")
_THREADS = 1 if "PYTEST_XDIST_WORKER" in os.environ else torch.get_num_threads()


@pytest.fixture(autouse=True, scope="session")
def _session_defaults():
    """The same defaults for fixtures of a wider scope, which are set up before `_isolated`."""
    os.environ.pop("VERIKERN_BACKEND", None)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    torch.set_num_threads(_THREADS)


@pytest.fixture(autouse=True)
def _isolated():
    """A test starts with no notices. It may call `torch.set_num_threads`, which is undone."""
    _notices._issued.clear()
    yield
    torch.set_num_threads(_THREADS)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(kind) is the folder of a saved model of one of `tiny_models.KINDS`. Don't change it."""
    from tiny_models import save_kind

    return functools.cache(lambda kind: save_kind(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """plain(name) is the folder of one of `ready_models.MODELS`."""
    from ready_models import MODELS
    from tiny_models import build

    @functools.cache
    def save(name):
        model_type, settings = MODELS[name]
        folder = tmp_path_factory.mktemp(name)
        build(model_type, **settings).bfloat16().save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def ready(plain, tmp_path_factory):
    """ready(name) is the folders of one of `ready_models.READY`, and of its decoded weights."""
    from quantized_checkpoints import write
    from ready_models import READY

    return functools.cache(
        lambda name: write(plain(READY[name][0]), tmp_path_factory.mktemp(name), READY[name][1])
    )
