"""Spares Triton's interpreter a set-up that it would repeat in every nested call."""

from unittest import mock

from triton.runtime.interpreter import InterpretedFunction

_call, _prepared_modules = InterpretedFunction.__call__, set()


def _call_prepared(function, *args, **kwargs):
    if function.fn.__module__ in _prepared_modules:
        return function.rewrite()(*args, **kwargs)
    _prepared_modules.add(function.fn.__module__)
    return _call(function, *args, **kwargs)


def with_quick_calls():
    """Each call of a device function would swap all of `triton.language` for NumPy's again."""
    return mock.patch.object(InterpretedFunction, "__call__", _call_prepared)
