"""Put safetrain in place of upstream's public names, for programs that do not import it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from safetrain._install.disk_cache import DiskCache
    from safetrain._install.replacement import Replacement


class Installation:
    """What `install` has been asked for, and has done. Every replacement reads it when called.

    Attributes:
        is_installed: A library keeps what it imported by name, so after `uninstall` our
            replacements must step aside.
        strict: Whether an escaped tracer is an error.
        reports: Whether the report is printed at exit.
        report_folder, collector: Where the workers leave their parts of the report, and the id of
            the process that reads them.
        cache: Whether programs are kept on disk, or the directory that the user has named for them.
        disk_cache: Does that, once JAX has been imported.
        compiles: How many programs JAX has asked for meanwhile, for safetrain and for itself.
        read_from_disk: How many of those it found in its disk cache, and so did not compile.
        rebound: The replacements that are in place, by the name of upstream's module.
    """

    def __init__(self) -> None:
        self.is_installed = self.strict = self.reports = False
        self.report_folder: str | None = None
        self.collector: int | None = None
        self.cache: bool | str = False
        self.disk_cache: DiskCache | None = None
        self.compiles = self.read_from_disk = 0
        self.rebound: dict[str, list[Replacement]] = {}


state = Installation()
