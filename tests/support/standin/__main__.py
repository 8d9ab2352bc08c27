"""`python -m tests.support.standin ARGUMENTS` runs Python with the stand-in plugged in."""

import os
import subprocess
import sys
import tempfile

from tests.support import standin

with tempfile.TemporaryDirectory() as journals:
    variables = os.environ | standin.environment(journals)
    sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], env=variables))
