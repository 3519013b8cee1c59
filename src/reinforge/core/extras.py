"""Optional dependencies, imported when first needed."""

import importlib
from types import ModuleType

from reinforge.core.errors import SettingsError


def need(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional module, or raises an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f"Install Reinforge with its `{extra}` extra: pip install '.[{extra}]'"
        raise SettingsError(f"{purpose} needs {module} ({error}). {advice}") from None
