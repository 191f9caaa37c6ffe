"""What each command does. The command line and the Python interface both call these."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

Source = str | Path | Mapping[str, Any]
