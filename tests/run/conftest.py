import shutil
from pathlib import Path

import pytest

from tests.run.runs import STOPPED, Command


@pytest.fixture(scope="session")
def command(target, data):
    return Command(target, data)


@pytest.fixture(scope="session")
def originals(command, tmp_path_factory):
    """A run that was stopped in step 4, and one that was never stopped. Both were best at step 2."""
    root = tmp_path_factory.mktemp("originals")
    assert command(root / "stopped", stop_at=4) == STOPPED
    assert command(root / "finished") == 0
    return root


@pytest.fixture
def stopped(originals, tmp_path):
    return shutil.copytree(originals / "stopped", tmp_path / "stopped")


@pytest.fixture
def finished(originals, tmp_path):
    return shutil.copytree(originals / "finished", tmp_path / "finished")


@pytest.fixture
def first_format(tmp_path, monkeypatch):
    """A folder that the first release wrote, stopped after step 2 of 5. Its paths start from the working folder."""
    shutil.unpack_archive(Path(__file__).with_name("format_1.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


@pytest.fixture
def second_format(first_format, tmp_path):
    """The same job as 0.2.0 left it, with the same target and data."""
    shutil.rmtree(first_format)
    shutil.unpack_archive(Path(__file__).with_name("format_2.tar.xz"), tmp_path, filter="data")
    return first_format


@pytest.fixture
def third_format(first_format, tmp_path):
    """The same job as 0.3.0 left it."""
    shutil.rmtree(first_format)
    shutil.unpack_archive(Path(__file__).with_name("format_3.tar.xz"), tmp_path, filter="data")
    return first_format
