"""`seqmix.compat.install`.

The folder `stand_ins` has a small module under each package's name, and the metadata by which other code recognises the
package. Putting it first on the path is all that a process needs, so workers inherit it in the usual ways.
"""

import importlib
import logging
import os
import sys

from seqmix.compat import catalog, importing, swapping

_log = logging.getLogger("seqmix.compat")


def install() -> dict[str, str]:
    """Make `flash_attn`, `causal_conv1d`, `accelerated_scan`, `mamba_ssm` and `fla` import seqmix's versions.

    It holds for this process and for those that it starts. Call it before importing the code that uses them.

    Returns:
        What was done about each package. That is also logged, at the level INFO.
    """
    folder = str(importing.FOLDER)
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    # An empty entry stands for the working directory, but an empty variable for nothing.
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *(entry for entry in inherited if entry != folder)])
    importlib.invalidate_caches()
    _refresh_transformers()
    report = {package: _take_over(package) for package in catalog.VERSIONS}
    for package, action in report.items():
        _log.info("%s: %s", package, action)
    return report


def _take_over(package: str) -> str:
    if package in sys.modules and package not in importing.STANDING_IN:
        return swapping.swap(package)
    if importing.real_spec(package) is None:
        return "seqmix stands in for it"
    if package in catalog.KEPT:
        return "the installed package stays, and its import will swap in the functions that seqmix has"
    return "seqmix stands in for it, and hides the installed package"


def _refresh_transformers() -> None:
    """It remembers which packages it did not find."""
    found = vars(sys.modules.get("transformers.utils.import_utils", os))
    for name, check in found.items():
        if name.startswith(("is_", "_package_distribution")) and hasattr(check, "cache_clear"):
            check.cache_clear()
    for package in catalog.VERSIONS:
        found.get("PACKAGE_DISTRIBUTION_MAPPING", {}).setdefault(package, [package])
