"""Hides from Python for Windows two things that Wine 8 lacks. Python can do without both."""

import _winapi
import sys

sys.modules["_wmi"] = None
del _winapi.CopyFile2
