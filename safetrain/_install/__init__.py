"""Put safetrain in place of upstream's public names, for programs that do not import it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from safetrain._install.replacement import Replacement


class Installation:
    """What `install` has been asked for, and has done. Every replacement reads it when called.

    Attributes:
        is_installed: A library keeps what it imported by name, so after `uninstall` our
            replacements must step aside.
        strict: Whether an escaped tracer is an error.
        reports: Whether the report is printed at exit.
        compiles: How many programs XLA has compiled meanwhile, for safetrain and for JAX itself.
        rebound: The replacements that are in place, by the name of upstream's module.
    """

    def __init__(self) -> None:
        self.is_installed = self.strict = self.reports = False
        self.compiles = 0
        self.rebound: dict[str, list[Replacement]] = {}


state = Installation()
