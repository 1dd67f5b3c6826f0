"""usage: scripts/fit [experiment ...]"""

import sys

from tools.fit import attention, conv, recurrence, scan, trials

EXPERIMENTS = {
    f"{module.__name__.rpartition('.')[2]}-{function.__name__.replace('_', '-')}": function
    for module in (attention, recurrence, scan, conv)
    for function in module.EXPERIMENTS
}


def main(names: list[str]) -> int:
    if not names or not EXPERIMENTS.keys() >= set(names):
        print(__doc__, *(f"  {name:20} {function.__doc__}" for name, function in EXPERIMENTS.items()), sep="\n")
        return 2 if names else 0
    chosen = [trial for name in names for trial in EXPERIMENTS[name]()]
    trials.compile_all(chosen)
    trials.time_all(chosen)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
