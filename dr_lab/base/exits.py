"""Ends a process on an error that is the user's to fix: a message, a non-zero status and no traceback."""

import contextlib
import errno
import sys
from collections.abc import Iterator
from pathlib import Path

from dr_lab.base.errors import DrLabError, ListedError

ROWS_SHOWN = 100


def _saved(text: str) -> Path:
    from dr_lab.base.cache import cached
    from dr_lab.base.keys import key_of

    return cached("errors", f"{key_of(text)}.txt", lambda path: path.write_text(text, errors="replace"))


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except ListedError as error:
        message = error.text(ROWS_SHOWN)
        if message != str(error):
            message += f"\nThe whole list is in {_saved(str(error))}"
        sys.exit(f"Error: {message}")
    except DrLabError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            sys.exit(
                f"Error: the disk is full{f' at {error.filename}' if error.filename else ''}. "
                "What was finished is kept. Free some space (see `dr-lab cache`), then run the same command."
            )
        sys.exit(f"Error: {error}")
