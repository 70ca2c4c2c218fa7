"""`python -m dselect` is the same as `dselect`."""

import sys

from dselect.cli import main

if __name__ == "__main__":
    sys.exit(main())
