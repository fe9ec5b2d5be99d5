"""`python -m luce.cli`, which needs no script on PATH."""

import sys

from luce.cli.main import main

sys.exit(main())
