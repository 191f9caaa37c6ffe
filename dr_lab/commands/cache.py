"""`cache`: lists the cache, and prunes it. All that it holds can be rebuilt."""

import time
from itertools import groupby

from dr_lab.base.cache import cache_folder, delete, entries
from dr_lab.base.console import say, show_table

DAY = 86_400


def cache(prune_days: float | None = None) -> None:
    rows, kept, freed = [], 0, 0
    for kind, of_kind in groupby(entries(), lambda entry: entry.folder.name):
        sizes, days = [], []
        for entry in of_kind:
            size = sum(path.stat().st_size for name in entry.files if (path := entry.folder / name).exists())
            idle = (time.time() - entry.path.stat().st_mtime) / DAY
            if prune_days is not None and idle >= prune_days:
                delete(entry)
                freed += size
            else:
                sizes.append(size)
                days.append(idle)
        if sizes:
            rows.append((kind, len(sizes), f"{sum(sizes) / 1e6:,.1f}", f"{max(days):.0f}"))
            kept += sum(sizes)
    show_table(str(cache_folder()), ("kind", "entries", "MB", "most days unused"), rows)
    say(f"{kept / 1e6:,.1f} MB in all" + ("" if prune_days is None else f"; {freed / 1e6:,.1f} MB freed"))
