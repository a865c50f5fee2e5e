"""`python -m bench` runs the suite, and `python -m bench --accelerator` the short benchmark for a GPU or TPU."""

import importlib
import sys

from bench.process import Failure

# Only one is imported. The second must start its clock at once, and leave the device to its contenders.
command = "bench.accelerator.contest" if "--accelerator" in sys.argv else "bench.suite"
try:
    importlib.import_module(command).main()
except Failure as failure:
    sys.exit(f"{failure}\n{failure.log}")
