"""The one logger. Reads, cache lookups and compiles are logged at the level DEBUG."""

import logging

log = logging.getLogger("callmodule")
