"""`cache`: lists the cache, and prunes it. All that it holds can be rebuilt."""

import re
import shutil
import time
from pathlib import Path

from dr_lab.console import say, show_table
from dr_lab.files import cache_folder

# Only these, since DR_LAB_CACHE may name a folder that holds other things too.
KINDS = ("images", "features", "backbones", "digests", "audits", "downloads", "medmnist", "synthetic", "prepared")
DAY = 86_400


def cache(prune_days: float | None = None) -> None:
    rows, freed = [], 0
    for kind in KINDS:
        for entry in sorted(entry for entry in cache_folder(kind).iterdir() if _is_ours(entry)):
            stats = [file.stat() for file in (entry, *entry.rglob("*"))]
            size, idle = sum(stat.st_size for stat in stats), (time.time() - max(stat.st_mtime for stat in stats)) / DAY
            if prune_days is not None and idle >= prune_days:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                freed += size
            else:
                rows.append((kind, size, idle))
    kinds = {kind: [row[1:] for row in rows if row[0] == kind] for kind in KINDS}
    table = [
        (kind, len(own), f"{sum(s for s, _ in own) / 1e6:,.1f}", f"{max(i for _, i in own):.0f}")
        for kind, own in kinds.items()
        if own
    ]
    show_table(str(cache_folder()), ("kind", "entries", "MB", "most days unused"), table)
    say(
        f"{sum(row[1] for row in rows) / 1e6:,.1f} MB in all"
        + f"; {freed / 1e6:,.1f} MB freed" * (prune_days is not None)
    )


def _is_ours(entry: Path) -> bool:
    return re.fullmatch(r"[0-9a-f]{32}(\.\w+)?", entry.name) is not None
