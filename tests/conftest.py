import functools
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests import tiny

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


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
