"""`help()` names every argument of every public thing, and its examples run."""

import doctest
import importlib
import inspect
import re

import pytest

MODULES = ["", "distributed", "geometry", "nn", "reference", "sparse", "xtr"]
MODULES += [f"integrations.{host}" for host in ("sentence_transformers", "pylate", "colpali")]
CALLED_BY_HOSTS = {"extra_repr", "on_init_end", "on_pre_optimizer_step"}


def public_things(module):
    names = getattr(module, "__all__", None) or [
        name
        for name, thing in vars(module).items()
        if getattr(thing, "__module__", "") == module.__name__ and not name.startswith("_")
    ]
    things = [getattr(module, name) for name in names]
    for thing in filter(lambda t: inspect.isfunction(t) or inspect.isclass(t), things):
        yield thing
        for name, method in inspect.getmembers(thing, inspect.isroutine):
            is_public = name == "__call__" or not (name.startswith("_") or name in CALLED_BY_HOSTS)
            if is_public and str(getattr(method, "__module__", "")).startswith("lateops"):
                yield method


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    if name.endswith("sentence_transformers"):
        pytest.importorskip("sentence_transformers", minversion="6.3")
    things = list(public_things(importlib.import_module(f"lateops.{name}".strip("."))))
    assert things
    for thing in things:
        text, label = inspect.getdoc(thing) or "", thing.__qualname__
        is_record = inspect.isclass(thing) and issubclass(thing, tuple)
        assert text, f"{label} has no docstring"
        assert ">>>" in text or is_record, f"{label} has no example"
        for argument in set(inspect.signature(thing).parameters) - {"self"}:
            assert re.search(rf"\b{argument}\b", text), f"{label} does not describe {argument}"
        example = doctest.DocTestParser().get_doctest(text, {}, label, None, 0)
        assert not doctest.DocTestRunner().run(example).failed, f"the example of {label} fails"
