import signal

import cyclopts

from bench.compare.races import main

signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as on Ctrl-C.
cyclopts.run(main)
