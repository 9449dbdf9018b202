import sys

from synthtrial.cli import main

sys.exit(main())
