"""`python -m safetrain`."""

import sys

from safetrain._install.launcher import main

if __name__ == "__main__":
    main(sys.argv[1:])
