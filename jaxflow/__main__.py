"""`python -m jaxflow`."""

import sys

from jaxflow.cli import main

sys.exit(main())
