import sys

from threadfix.cli import main

sys.exit(main())
