"""Runs functions in a fresh Python process."""

import contextlib
import multiprocessing
import os
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from unittest import mock


def _call(name, *arguments):
    return pkgutil.resolve_name(name)(*arguments)


@contextlib.contextmanager
def fresh_process(**environment):
    """Yields call("module:function", *arguments). The process lasts as long as the context."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):
            pool.submit(int).result()
        yield lambda *call: pool.submit(_call, *call).result()
