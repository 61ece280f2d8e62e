import argparse
import importlib
import os
import pkgutil
import platform
import signal
import sys

import benchmarks


def main():
    found = pkgutil.iter_modules(benchmarks.__path__)
    names = [m.name for m in found if not m.ispkg and not m.name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"tables to run (default: {', '.join(names)})")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no table named {', '.join(unknown)}; there are: {', '.join(names)}")
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, load {os.getloadavg()[0]:.1f}"
        + (". Quick run: these figures are not measurements." if options.quick else "")
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    faults = []
    for name in options.names or names:
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n## {name}: {module.__doc__.splitlines()[0]}\n", flush=True)
        table = module.run(options.quick)
        print(table, flush=True)
        faults += table.faults
    # A missed target may be a noisy machine. A loss never is.
    return 1 if faults else 0


sys.exit(main())
