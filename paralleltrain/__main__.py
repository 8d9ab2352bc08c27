"""`python -m paralleltrain`."""

import sys

from paralleltrain.cli import main

sys.exit(main())
