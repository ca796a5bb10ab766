import dataclasses
import functools
import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

from draftline.engine import client
from draftline.kernels import backend
from tests import tiny, warm
from tests.mock_server import Mock

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


# Those that take about 15 s or more.
SLOW_FILES = {
    "test_compiling.py",
    "test_decode.py",
    "test_engines.py",
    "test_features.py",
    "test_head.py",
    "test_loss_curves.py",
    "test_plan.py",
    "test_prepare.py",
    "test_ranks.py",
    "test_recipes.py",
    "test_step.py",
    "test_torchrun.py",
    "test_train.py",
}


def pytest_configure():
    """A shell's background job ignores SIGINT, and the tests of Ctrl-C would then wait for ever."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """The slow files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)


def pytest_collection_finish():
    """Every `train` collects garbage, which is slow while it has to walk all that torch and transformers import."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    """What is drawn on import is not covered, and needs a generator of its own."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def targets(tmp_path_factory):
    """A function from a family's name to the folder of a tiny model."""
    return functools.cache(lambda family: tiny.save_target(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def target(targets):
    return targets("llama")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "chat.jsonl", tiny.conversations(60))


@pytest.fixture(scope="session")
def shared_data():
    """Third-party data that may lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no ../shared/data")
    return folder


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_DELAY", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Mock() as mock:
        yield mock


@pytest.fixture(scope="session")
def warm_server():
    server, process = warm.start_server()
    with process, server.control:
        yield server


@pytest.fixture
def warm_children(request, monkeypatch):
    """Ranks, workers and `python -m draftline` start with their imports done. A GPU does not survive such a fork."""
    if sys.platform == "linux" and not torch.cuda.is_available():
        monkeypatch.setattr(subprocess, "_fork_exec", request.getfixturevalue("warm_server").fork_exec)


def round_to_fp8_as_hardware_does(monkeypatch):
    """The interpreter's own conversion drops the carry when it rounds up to a power of two."""
    from triton.runtime import interpreter

    own = interpreter._convert_float

    def convert(values, source, destination, rounding):
        if destination != backend.tl.float8e4nv:
            return own(values, source, destination, rounding)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def index_as_new_numpy_allows(monkeypatch):
    """Triton 3.6 takes `int` of an array with one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    own = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        own(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


def spare_the_interpreter_idle_work(monkeypatch):
    """Three things that change no result take most of the interpreter's time.

    It patches `triton.language` again for each call within a kernel, although that lasts to the end of the launch. It
    checks each integer operation for overflow, and then drops the answer because `debug` is off. And it builds its
    table of NumPy's types for each look-up.
    """
    from triton.runtime import interpreter

    own_launch = interpreter.GridExecutor.__call__
    own_patch = interpreter._patch_lang
    patched_modules = set()

    def launch(executor, *arguments, **options):
        patched_modules.clear()
        return own_launch(executor, *arguments, **options)

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return own_patch(function)

    own_look_up = interpreter._get_np_dtype
    numpy_types = {}

    def look_up(triton_type):
        name = triton_type.scalar.name
        if name not in numpy_types:
            numpy_types[name] = own_look_up(triton_type)
        return numpy_types[name]

    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter, "_get_np_dtype", look_up)
    monkeypatch.setattr(builder, "options", options)


@pytest.fixture(params=["reference", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Each way in which an operation can run: as its reference, in Triton's interpreter, and on a GPU."""
    if request.param == "interpreter":
        if backend.triton is None or torch.cuda.is_available():
            pytest.skip("needs Triton and no GPU")
        monkeypatch.setattr(backend, "DEVICES", {"cpu"})
        round_to_fp8_as_hardware_does(monkeypatch)
        spare_the_interpreter_idle_work(monkeypatch)
        if backend.triton.__version__.startswith("3.6."):
            index_as_new_numpy_allows(monkeypatch)
    return torch.device("cuda" if request.param == "cuda" else "cpu")
