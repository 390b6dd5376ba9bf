"""`help()` names every argument of every public thing, and its examples run."""

import doctest
import importlib
import inspect
import re

import pytest

import lateops

MODULES = ["distributed", "geometry", "nn", "reference", "sparse", "xtr"]
HOSTS = {
    "sentence_transformers": "sentence_transformers",
    "pylate": "pylate",
    "colpali": "colpali_engine",
}


def public_things(module):
    names = getattr(module, "__all__", None) or [
        name
        for name, thing in vars(module).items()
        if getattr(thing, "__module__", "") == module.__name__ and not name.startswith("_")
    ]
    things = [getattr(module, name) for name in names]
    for thing in filter(lambda t: inspect.isfunction(t) or inspect.isclass(t), things):
        yield thing, True
        members = vars(thing).items() if inspect.isclass(thing) else ()
        for name, member in members:
            is_method = inspect.isfunction(member) or isinstance(member, classmethod)
            if is_method and not name.startswith("_") and name != "extra_repr":
                yield getattr(thing, name), False


def check(module):
    for thing, needs_example in public_things(module):
        text, name = inspect.getdoc(thing) or "", thing.__qualname__
        is_record = inspect.isclass(thing) and issubclass(thing, tuple)
        assert text, f"{name} has no docstring"
        assert ">>>" in text or is_record or not needs_example, f"{name} has no example"
        for argument in set(inspect.signature(thing).parameters) - {"self"}:
            assert re.search(rf"\b{argument}\b", text), f"{name} does not describe {argument}"
        example = doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
        assert not doctest.DocTestRunner().run(example).failed, f"the example of {name} fails"


@pytest.mark.parametrize("name", ["lateops", *MODULES])
def test_lateops(name):
    check(getattr(lateops, name, lateops))


@pytest.mark.parametrize("name", HOSTS)
def test_integrations(name):
    host = pytest.importorskip(HOSTS[name])
    if name == "sentence_transformers" and not hasattr(host, "MultiVectorEncoder"):
        pytest.skip("it needs sentence-transformers 6")
    check(importlib.import_module(f"lateops.integrations.{name}"))
