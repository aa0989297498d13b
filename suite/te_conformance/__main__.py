import sys

from te_conformance.cli import main

sys.exit(main())
