"""A benchmark harness for backdoor detectors on text classifiers."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from heron_bench.api import Zoo
    from heron_bench.scanner.scan import scan

__all__ = ["Zoo", "__version__", "scan"]
__version__ = "0.1.0"

# They are imported on first use, so that importing the package is instant.
_EXPORTS = {"Zoo": "heron_bench.api:Zoo", "scan": "heron_bench.scanner.scan:scan"}


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_EXPORTS[name])
