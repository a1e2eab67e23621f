"""Python imports this as it starts, in each subprocess of a test. `conftest.py` sees to that.

It writes each fallback of safetrain's to a file, where the test's process finds it.
"""

import logging
import os
import time

_FOLDER = os.environ.get("SAFETRAIN_TEST_FALLBACKS")


def _record_fallback(record):
    if _FOLDER and record.levelno >= logging.WARNING:
        path = os.path.join(_FOLDER, f"{time.time_ns()}-{os.getpid()}.txt")
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(record.getMessage())
    return True


# Unlike a handler, a filter changes nothing that is printed, and does not see "safetrain.fit".
logging.getLogger("safetrain").addFilter(_record_fallback)
