"""`seqmix.compat.install`."""

import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from seqmix.compat import swapping
from seqmix.compat.startup import seqmix_finder
from seqmix.compat.startup.seqmix_finder import PACKAGES, WITHOUT

_log = logging.getLogger("seqmix.compat")


def install(*, without: Iterable[str] = ()) -> dict[str, str]:
    """Run code that was written for flash-attn, causal-conv1d, accelerated-scan, mamba-ssm or fla on seqmix.

    An installed package stays, with seqmix's functions swapped in. seqmix stands in for the others. This holds for this
    process and for those that it starts. Call it before importing the code that uses them.

    Args:
        without: the packages to leave alone, by the names under which they are imported.

    Returns:
        What was done about each package. That is also logged, at the level INFO.
    """
    left_out = {name.replace("-", "_") for name in ([without] if isinstance(without, str) else without)}
    if unknown := left_out - set(PACKAGES):
        raise ValueError(f"without must name some of {PACKAGES}, got {sorted(unknown)}")
    os.environ[WITHOUT] = ",".join(sorted(left_out | {*os.environ.get(WITHOUT, "").split(",")} - {""}))
    # An empty entry stands for the working directory, but an empty variable for nothing.
    inherited = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    folder = str(Path(seqmix_finder.__file__).resolve().parent)
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *(entry for entry in inherited if entry != folder)])
    finder = seqmix_finder.activate()
    finder.announce()
    report = {package: _take_over(finder, package) for package in PACKAGES}
    for package, action in report.items():
        _log.info("%s: %s", package, action)
    return report


def _take_over(finder: Any, package: str) -> str:
    if not finder.serves(package):
        return "it is left alone"
    if finder.stands_in_for(package):
        return "seqmix stands in for it"
    if package in sys.modules:
        return swapping.swap(package)
    return "the installed package stays, and its import will swap in the functions that seqmix has"
