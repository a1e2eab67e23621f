"""Recognise the errors that JAX gives no type of their own, and tells apart only by their text.

`tests/test_assumptions.py` provokes each, so that a JAX which words one differently fails there.
"""

import re


def is_about_a_deleted_array(error: Exception) -> bool:
    """Whether a call was given an array that had been deleted or donated."""
    return "has been deleted" in str(error) or "deleted or donated" in str(error)


def is_about_donation(error: Exception) -> bool:
    """Whether a call could not donate a buffer, such as one that is also another argument."""
    return "donate" in str(error)


def is_refused_move_between_devices(error: Exception) -> bool:
    """Whether a transfer guard has stopped a copy from one device to another."""
    return "Disallowed device-to-device transfer" in str(error)


def line_that_made_the_tracer(error: Exception) -> str | None:
    """What an `UnexpectedTracerError` says of where the dead tracer was made."""
    match = re.search(r"created on line (.+?)\. *\n", str(error))
    return match[1] if match else None


def is_about_a_function_as_argument(error: Exception) -> bool:
    """Whether a jitted function was given a Python function where it takes an array."""
    return "<class 'function'>" in str(error)


def keywords_named_by(error: Exception, keywords: tuple[str, ...]) -> set[str]:
    """Which of the `keywords` of a call Python, or the function that was called, complains of."""
    text = str(error).partition("Did you mean")[0]  # Python goes on to name one that is taken.
    return {name for name in keywords if repr(name) in text}
