"""Makes each Python process that a test starts spend less time in the garbage collector.

`tests/conftest.py` puts this folder on `PYTHONPATH`. The suite starts hundreds of short-lived processes, and
about a quarter of an import's time would go to collections that find nothing: those during the import, and
the one at exit.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
