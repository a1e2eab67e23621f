"""Run a script, a module or a command in this process, as `python` itself would."""

import builtins
import importlib.machinery
import io
import marshal
import os
import pkgutil
import re
import runpy
import sys
import types
from typing import Any, NoReturn

from safetrain._install.rebinding import install
from safetrain._tracebacks import filtered, is_ours
from safetrain.errors import InvalidArgumentError

USAGE = """\
usage: python -m safetrain [OPTIONS] (script.py | -m module | -c command) [ARGS]

Run a program as python does, with JAX, Optax and NNX compiling each program once.

  --strict     make a tracer that escapes from your code an error, rather than a warning
  --report     print at exit the compiles that were saved, and your lines that keep compiling
  --cache      keep programs on disk, so that a later run with other numbers compiles nothing
  --cache=DIR  the same, in DIR rather than in JAX's own cache directory or ~/.cache/safetrain

Python's own options go first: python -u -m safetrain script.py"""


def main(argv: list[str]) -> None:
    options: dict[str, Any] = {}  # Each is `--name` here, and `name=` to `install`.
    while argv and (option := re.fullmatch("--(strict|report|cache)|--cache=(.*)", argv[0])):
        options[option[1] or "cache"] = True if option[1] else option[2]
        if argv.pop(0) == "--cache" and argv[1:] and _is_no_program(argv[0]):
            _refuse(f"error: {argv[0]} is no program. To cache there, write --cache={argv[0]}")
    if argv[:1] == ["-u"]:  # Submitit adds it to the command that it is given for Python.
        del argv[0]
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(line_buffering=True)
    kind, target, args = _what_to_run(argv)
    try:
        install(**options)
    except InvalidArgumentError as error:
        _refuse(f"error: {error}")
    # The new `__main__` stays afterwards, for the threads and exit handlers that pickle from it.
    sys.modules["__main__"] = program = types.ModuleType("__main__")
    vars(program).update(__builtins__=builtins, __annotations__={})
    if not sys.flags.safe_path:
        del sys.path[0]  # The folder that `python -m safetrain` put there.
    try:
        _run(kind, target, args, vars(program))
    except SystemExit:
        raise
    except BaseException:
        _hide_our_frames_from_excepthook()
        raise  # Python's own handling gives the exit code, and for Ctrl-C the signal.


def _is_no_program(word: str) -> bool:
    """Whether `word` looks like a directory, existing or not, that Python could not run."""
    is_runnable = os.path.isfile(word) or os.path.isfile(os.path.join(word, "__main__.py"))
    return not (is_runnable or word.startswith(("-", "/dev/")) or word.endswith(".py"))


def _what_to_run(argv: list[str]) -> tuple[str, str, list[str]]:
    """`-m`, `-c` or nothing for a script; what that names; and its arguments."""
    first = argv[0] if argv else ""
    if first in ("-h", "--help"):
        print(USAGE)
        sys.exit(0)
    if first in ("-m", "-c", "--") and argv[1:]:
        return first.removeprefix("--"), argv[1], argv[2:]
    if first[:2] in ("-m", "-c") and first[2:]:
        return first[:2], first[2:], argv[1:]
    if first and (first == "-" or not first.startswith("-")):
        return "", first, argv[1:]
    is_incomplete = first in ("", "-m", "-c", "--")
    _refuse(f"{USAGE}\n\nerror: {'nothing to run' if is_incomplete else f'no option {first}'}")


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def _run(kind: str, target: str, args: list[str], namespace: dict[str, object]) -> None:
    sys.argv[:] = [kind or target, *args]
    # The function that `python -m` calls. The public ones run in a temporary `__main__`.
    run_as_main = vars(runpy)["_run_module_as_main"]
    path = os.path.join(os.getcwd(), target)
    if kind == "-m":
        _put_first_on_path(os.getcwd())
        run_as_main(target)
    elif kind == "-c" or target == "-":
        _put_first_on_path("")
        source, name = (target, "<string>") if kind else (sys.stdin.read(), "<stdin>")
        namespace["__loader__"] = importlib.machinery.BuiltinImporter
        exec(compile(source, name, "exec", dont_inherit=True), namespace)
    elif pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        sys.path.insert(0, path)
        run_as_main("__main__", alter_argv=False)
    else:
        _put_first_on_path(os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        exec(_code_of(path), namespace)


def _put_first_on_path(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path.insert(0, folder)


def _code_of(path: str) -> types.CodeType:
    try:
        with io.open_code(path) as file:
            contents = file.read()
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        _refuse(f"{sys.orig_argv[0]}: can't open file {path!r}: {reason}")
    if path.endswith(".pyc"):
        return marshal.loads(contents[16:])
    return compile(contents, path, "exec", dont_inherit=True)


def _hide_our_frames_from_excepthook() -> None:
    hook = sys.excepthook

    def show(
        kind: type[BaseException], error: BaseException, traceback: types.TracebackType | None
    ) -> None:
        sys.excepthook = hook
        for is_launchers in (False, True):  # First `runpy`'s frames that started us, then ours.
            while traceback is not None and is_ours(traceback) == is_launchers:
                traceback = traceback.tb_next
        sys.last_traceback = traceback = filtered(traceback)
        hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = show
