"""`python -m benchmarks`."""

import argparse
import datetime
import signal
import sys
import time
from pathlib import Path
from types import FrameType

from benchmarks import results as store
from benchmarks.cases import NAMES
from benchmarks.results import UsageError


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be more than 0")
    return float(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks", description="Compare safetrain with upstream.")
    add = parser.add_argument
    add("--quick", action="store_true", help="the README's main rows, within 2 minutes")
    add("--list", action="store_true", help="list the cases")
    add("--case", action="append", choices=NAMES, metavar="NAME", help="run this case; repeatable")
    add("--device", choices=["cpu", "gpu"], help="default: a GPU if JAX has one")
    add("--out", type=Path, metavar="DIR", help="default: a new folder under results/")
    add(
        "--resume", action="store_true", help="run what the results in --out lack or did not finish"
    )
    add(
        "--repeats", type=int, choices=range(1, 100), metavar="N", help="processes for each variant"
    )
    add("--jobs", type=int, choices=range(1, 100), metavar="N", help="workers side by side")
    add("--minutes", type=_positive, help="stop after this long; on a GPU, 29 (4.5 with --quick)")
    add("--max-seconds", type=_positive, metavar="S", help="each worker's time cap")
    add("--max-gib", type=_positive, metavar="G", help="each worker's RSS cap; 3/4 of what is free")
    add("--upstream-python", metavar="PATH", help="also run upstream under this interpreter")
    add("--report", type=Path, metavar="DIR", help="write the report of saved results again")
    add("--compare", type=Path, nargs=2, metavar=("OLD", "NEW"), help="compare two saved runs")
    options = parser.parse_args()
    options.started = time.monotonic()
    if options.resume and options.out is None:
        parser.error("--resume needs --out DIR")
    return options


def main(options: argparse.Namespace) -> int:
    try:
        from rich.console import Console

        from benchmarks import report, runner, schedule
    except ImportError as error:
        raise UsageError(f"{error}. Install the `bench` extra: pip install '.[bench]'.") from None
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    if options.list:
        for name, case in runner.describe("cpu", NAMES)["cases"].items():
            print(f"{name:16} {case['title']}{' (in --quick)' * case['in_quick']}")
        return 0
    if options.compare:
        print(report.comparison(*map(store.load, options.compare)))
        return 0
    if options.report:
        folder = options.report if options.report.is_dir() else options.report.parent
        print(report.write(store.load(options.report), options.out or folder))
        return 0

    options.out = options.out or Path("results", f"{datetime.datetime.now():%Y-%m-%d-%H%M%S}")
    setup = runner.prepare(options)
    results = setup.results
    console.print(report.heading(results), width=min(console.width, report.WIDTH))
    options.out.mkdir(parents=True, exist_ok=True)
    interrupted, left = False, 0
    try:
        left = schedule.Schedule(setup, options, console).run()
    except KeyboardInterrupt:
        interrupted = True
    if results["runs"]:
        path = report.write(results, options.out)
        if options.case or not options.quick:
            report.show_cases(results, console)
        console.print(f"Wrote {path}", soft_wrap=True)
        report.show_summary(results, console)
    if interrupted or left:
        why = "Interrupted" if interrupted else f"Out of time, with {left} runs to go"
        console.print(f"{why}. To go on, add: --resume --out {options.out}", soft_wrap=True)
    problems = report.problems(results)
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 130 if interrupted else int(bool(problems))


def _interrupt(number: int, frame: FrameType | None) -> None:
    """End as on Ctrl-C. A closing terminal hangs up twice, which must not cut that short."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # ASCII has no µ.
    signal.signal(signal.SIGTERM, _interrupt)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _interrupt)
    try:
        sys.exit(main(parse()))
    except (UsageError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
