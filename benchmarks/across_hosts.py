"""What it costs to compare new calls across hosts: python -m benchmarks.across_hosts [CHECKOUT]

The two ranks share no memory. CHECKOUT is a folder with another version of safecoll, whose steady
loop runs beside this one's in the same processes.
"""

import importlib
import itertools
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as torch_dist

import safecoll
from benchmarks import harness
from benchmarks.harness import heading, report, timed

OTHER = "other_coll"
CALLS, NEW_CALLS = 400, 4000


def copy_under_another_name(checkout, folder):
    for path in Path(checkout, "safecoll").rglob("*.py"):
        target = Path(folder, OTHER, path.relative_to(Path(checkout, "safecoll")))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(path.read_text().replace("safecoll", OTHER))


def checked(library, call, repeats):
    """Each sample starts the checks afresh, and so with all of their budget."""

    def measure():
        library.configure(checks="on")
        library.watch()
        timed(call if repeats == CALLS else lambda: library.all_reduce(torch.zeros(4)), 20)()
        seconds = timed(call, repeats)()
        library.configure(checks="off")
        return seconds

    return measure


def rank_main(join, folder):
    join(torch_dist)
    sys.path.append(folder)
    libraries = [importlib.import_module(OTHER)] if Path(folder, OTHER).exists() else []
    tensor = torch.zeros(4)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as own_folder:
        for library in (*libraries, safecoll):
            library.configure(shm_dir=own_folder)
        heading("Loop", "Variant", "Time", "Ratio")
        steady = {
            name: checked(library, lambda library=library: library.all_reduce(tensor), CALLS)
            for name, library in zip(["the other version"], libraries, strict=False)
        }
        steady["this version"] = checked(safecoll, lambda: safecoll.all_reduce(tensor), CALLS)
        report("one `all_reduce`", steady, 200, {"this version": 1.02} if libraries else {})

        def reduce(is_new):
            """Both send 1 to 4,000 bytes, and 2,000 on average."""
            safecoll.all_reduce(room[: next(lengths) if is_new else NEW_CALLS // 2])

        room = torch.zeros(NEW_CALLS, dtype=torch.uint8)
        lengths = itertools.cycle(range(1, NEW_CALLS + 1))
        changing = {
            "the same shape": checked(safecoll, lambda: reduce(False), NEW_CALLS),
            "every call new": checked(safecoll, lambda: reduce(True), NEW_CALLS),
        }
        report(f"{NEW_CALLS:,} calls", changing, 15, {"every call new": 1.5})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as copies:
        if sys.argv[1:]:
            copy_under_another_name(sys.argv[1], copies)
        harness.launch(rank_main, 2, copies)
