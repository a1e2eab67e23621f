"""`%load_ext safetrain` and `%unload_ext safetrain`."""

from safetrain._install.rebinding import install, uninstall


def load_ipython_extension(shell: object) -> None:
    install()


def unload_ipython_extension(shell: object) -> None:
    uninstall()
