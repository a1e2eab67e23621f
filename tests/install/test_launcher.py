"""`python -m safetrain` against `python`: the same output and exit code."""

import py_compile
import signal
import zipapp

import pytest

from tests.probes import python

FLAG = "-m", "safetrain"
# A process that is started in the background ignores the signal.
CTRL_C = "from signal import *; signal(SIGINT, default_int_handler); raise_signal(SIGINT)"
DESCRIBE = """\
import atexit, pickle, sys
class Local: pass
print(sys.argv, sys.path, vars(sys.modules["__main__"]) is globals())
print(__name__, globals().get("__file__"), __package__, __spec__ and __spec__.name, __doc__)
print(type(__builtins__), sorted(globals()))
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Local()))), sys.argv[0]))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "package").mkdir()
    for name in ("script.py", "package/__main__.py", "package/module.py"):
        (tmp_path / name).write_text(DESCRIBE)
    (tmp_path / "link.py").symlink_to(tmp_path / "package/module.py")
    zipapp.create_archive(tmp_path / "package", tmp_path / "archive.pyz")
    return tmp_path


def assert_as_python(folder, *args, before=()):
    plain = python(*before, *args, cwd=folder, check=False)
    ours = python(*before, *FLAG, *args, cwd=folder, check=False)
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )
    return ours


@pytest.mark.parametrize(
    "start",
    [
        *("script.py", "./package/module.py", "link.py", "package", "archive.pyz"),
        *("-m script", "-mscript", "-m package", "-m package.module"),
    ],
)
def test_the_program_sees_what_it_would(folder, start):
    done = assert_as_python(folder, *start.split(), "--strict", "-m", "a b")
    assert done.returncode == 0 and "'--strict', '-m', 'a b']" in done.stdout


def test_commands_and_pythons_own_options(folder):
    assert "['-c', 'x']" in assert_as_python(folder, "-c", DESCRIBE, "x").stdout
    assert assert_as_python(folder, "script.py", before=["-P"]).returncode == 0
    (folder / "hello.py").write_text("print(__name__)")
    py_compile.compile(folder / "hello.py", folder / "hello.pyc")
    assert assert_as_python(folder, "hello.pyc").stdout == "__main__\n"


@pytest.mark.parametrize("start", ["ends.py", "-m ends"])
@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("raise SystemExit(3)", 3),
        ("import sys; sys.exit('why')", 1),
        ("def f():\n    try: 1 / 0\n    except Exception as e: raise KeyError(2) from e\nf()", 1),
        ("import sys; sys.excepthook = lambda *e: print(e[2].tb_frame.f_code.co_name); 1 / 0", 1),
        ("def (:", 1),
        (CTRL_C, -signal.SIGINT),
    ],
    ids=["code", "message", "exception", "hook", "syntax", "ctrl-c"],
)
def test_it_ends_as_it_would(folder, start, source, code):
    (folder / "ends.py").write_text(source)
    assert assert_as_python(folder, *start.split()).returncode == code


def test_what_cannot_be_run(folder):
    assert assert_as_python(folder, "missing.py").returncode == 2
    assert assert_as_python(folder, "-m", "missing").returncode == 1
    for args, reason in [((), "nothing to run"), (("--stric", "x.py"), "no option --stric")]:
        done = python(*FLAG, *args, check=False)
        assert done.returncode == 2 and reason in done.stderr and "usage:" in done.stderr
    assert "--report" in python(*FLAG, "--help").stdout


def test_the_programs_own_modules_are_not_hidden(folder):
    names = "bisect", "hashlib", "json", "platform", "random", "shutil", "tempfile"
    for name in names:
        (folder / f"{name}.py").write_text("print('my own')")
    (folder / "script.py").write_text(f"import {', '.join(names)}")
    assert assert_as_python(folder, "script.py").stdout.count("my own") == len(names)


def test_nothing_is_imported_early():
    code = "import sys; print(sorted({'jax', 'numpy', 'optax', 'flax'} & set(sys.modules)))"
    assert python(*FLAG, "--strict", "-c", code).stdout == "[]\n"


@pytest.mark.full
def test_a_script_can_still_set_jax_up():
    code = """
import os, portpicker
os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=3", JAX_ENABLE_X64="1")
import jax, optax
from flax import nnx
step, tx = jax.jit(lambda x: x + 1.0), optax.adam(0.1)
jax.distributed.initialize(f"localhost:{portpicker.pick_unused_port()}", 1, 0)
print(jax.device_count(), step(1.0).dtype, type(step).__module__)
"""
    done = python(*FLAG, "-c", code, JAX_PLATFORMS="cpu")
    assert done.stdout.endswith("3 float64 safetrain._install.jitted\n")


@pytest.mark.full
def test_an_error_under_jit_has_the_traceback_that_it_would(folder):
    (folder / "fails.py").write_text(
        "import jax\n@jax.jit\ndef f(x):\n    return jax.grad(lambda y: y.missing)(x)\nf(1.0)"
    )
    assert "AttributeError" in assert_as_python(folder, "fails.py").stderr


WORKERS = """
import multiprocessing, sys
from jax import jit

def work(x):
    from safetrain._install import state
    return type(jit(abs)).__module__, state.strict, x + 1

if __name__ == "__main__":
    for method in ("spawn", "forkserver", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(*pool.apply(work, (1,)))
"""


@pytest.mark.full
def test_workers_have_it_even_if_they_ignore_the_environment(folder):
    (folder / "workers.py").write_text(WORKERS)
    done = python("-E", *FLAG, "--strict", "workers.py", cwd=folder)
    assert done.stdout == "safetrain._install.jitted True 2\n" * 3


@pytest.mark.full
def test_in_a_notebook():
    cells = "%load_ext safetrain", "import jax", "ours = jax.jit", "%unload_ext safetrain"
    cells += ("print(ours.__module__, jax.jit is ours.__wrapped__)",)
    code = "from IPython import InteractiveShell as Shell\n"
    code += f"for cell in {cells}: Shell.instance().run_cell(cell).raise_error()"
    assert python("-c", code).stdout == "jax True\n"
