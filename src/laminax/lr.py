"""`laminax.supervised.lr_schedules`, under its short name."""

import sys

from laminax.supervised import lr_schedules

sys.modules[__name__] = lr_schedules
