"""Python imports this as it starts, in every descendant of a process that has installed safetrain.

`install` puts this folder on `PYTHONPATH`. Any Python 3 may get here, also one without safetrain.
"""

import os
import sys
from importlib import import_module, machinery, util

_HERE = os.path.dirname(__file__)
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def _install() -> None:
    if "safetrain" not in sys.modules:  # The parent may have had it from its working directory.
        spec = machinery.PathFinder.find_spec("safetrain", [_ROOT])
        assert spec is not None and spec.loader is not None
        sys.modules["safetrain"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["safetrain"])
    import_module("safetrain._install.rebinding").install_in_worker(os.environ["SAFETRAIN_OPTIONS"])


sys.path[:] = [entry for entry in sys.path if entry != _HERE]
_this = sys.modules.pop(__name__)
try:
    if util.find_spec(__name__) is not None:  # The one that this file has hidden.
        import_module(__name__)
finally:
    sys.modules.setdefault(__name__, _this)
    _python = os.path.realpath(sys.prefix) + " " + sys.version
    if os.environ.get("SAFETRAIN_PYTHON") == _python and "SAFETRAIN_OPTIONS" in os.environ:
        _install()
