"""Run the benchmarks, print a table and draw a chart. Other arguments go to pytest, as -k does."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from bench import report

FOLDER = Path(__file__).parent
# glibc then keeps freed memory, so no contender pays for page faults.
WARM_ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--out", type=Path, default=FOLDER / "out", help="where results go")
    parser.add_argument("--warm-allocator", action="store_true", help="never return freed memory")
    parser.add_argument("--append", action="store_true", help="keep the rows of earlier runs")
    parser.add_argument("--report", action="store_true", help="only tabulate the saved rows")
    args, pytest_args = parser.parse_known_args()

    args.out.mkdir(parents=True, exist_ok=True)
    rows = args.out / "rows.jsonl"
    status = 0
    if not args.report:
        if not args.append:
            rows.unlink(missing_ok=True)
        command = [sys.executable, "-m", "pytest", str(FOLDER), "-q", "--disable-warnings"]
        command += ["--tb=short", f"--rows={rows}", *pytest_args]
        extra = {"GLIBC_TUNABLES": WARM_ALLOCATOR} if args.warm_allocator else {}
        status = subprocess.call(command, env=os.environ | extra)
    if not rows.exists() or not rows.stat().st_size:
        print(f"There is no row in {rows}", file=sys.stderr)
        return status or 1

    hardware, families = report.read(rows)
    table = report.table(hardware, families, any(a.startswith("--sweep") for a in pytest_args))
    (args.out / "table.md").write_text(table + "\n")
    report.chart(hardware, families, args.out / "chart.png")
    print(f"{table}\n\nThe rows, the table and the chart are in {args.out}")
    return status


if __name__ == "__main__":
    sys.exit(main())
