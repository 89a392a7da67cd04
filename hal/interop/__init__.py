"""Exchange with other libraries and their files. Each library is imported on first use."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hal.interop import torch as torch
else:

    def __getattr__(name):
        if name == "torch":
            return importlib.import_module("hal.interop.torch")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
