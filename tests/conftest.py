import os
from pathlib import Path

import pytest
import torch

# Triton reads this when it is imported, and lateops too.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from hypothesis import Phase, settings
from support import backends

from lateops._core import repeats

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.register_profile(
    "no-shrinking", settings.get_profile("repeatable"), phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption(
        "--backends", help="run only the shared suite, on these comma-separated backends"
    )
    parser.addoption("--full", action="store_true", help="also run what is too slow for CI")
    parser.addoption("--examples", type=int, help="random cases per backend in the property tests")
    parser.addoption("--plans", type=int, help="Triton plans to compile for each chip")
    parser.addoption("--collection", type=Path, help="a folder of real texts, in BEIR's layout")
    parser.addoption("--require-gpu", action="store_true", help="fail when there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("no GPU was found")
    if "compiled" in (config.getoption("--backends") or "") and backends.triton.INTERPRETED:
        raise pytest.UsageError("--backends=compiled needs TRITON_INTERPRET=0")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--backends"):
        items[:] = [item for item in items if "backend" in item.fixturenames]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = backends.NAMES
        if chosen := metafunc.config.getoption("--backends"):
            names = [
                n for n in names + backends.ON_REQUEST if n.startswith(tuple(chosen.split(",")))
            ]
        # A module that concerns some backends only names them.
        names = [n for n in names if n in getattr(metafunc.module, "BACKENDS", names)]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture(autouse=True)
def no_earlier_calls():
    """Tests swap backends and plans, which a program never does."""
    repeats._known.clear()


@pytest.fixture
def backend(request):
    with backends.activate(request.param) as active:
        yield active


@pytest.fixture
def full(request):
    if not request.config.getoption("--full"):
        pytest.skip("make test-full runs it")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
