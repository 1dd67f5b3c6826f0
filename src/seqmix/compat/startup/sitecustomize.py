"""Python runs this at its start once `seqmix.compat.install()` has put this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    importlib.import_module("seqmix_finder").activate()
    # This module hides any other of its name, which must still run.
    here = os.path.dirname(os.path.realpath(__file__))
    later = [os.path.realpath(entry) for entry in sys.path]
    spec = importlib.machinery.PathFinder.find_spec(__name__, later[len(later) - later[::-1].index(here) :])
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_start()
