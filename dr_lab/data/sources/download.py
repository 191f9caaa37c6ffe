"""Fetches a public data set into the cache, once."""

import shutil
import tempfile
import urllib.parse
from pathlib import Path

from dr_lab.base.cache import cached
from dr_lab.base.console import console
from dr_lab.base.errors import DrLabError
from dr_lab.base.keys import key_of
from dr_lab.config.data import Download


def fetch(download: Download) -> Path:
    name = Path(urllib.parse.urlsplit(download.url).path).name
    return cached("downloads", key_of(download.md5, name), lambda folder: _download(download, folder / name)) / name


def _download(download: Download, path: Path) -> None:
    import pooch

    path.parent.mkdir()
    downloader = pooch.HTTPDownloader(progressbar=console.is_terminal, timeout=60)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        try:
            file = pooch.retrieve(download.url, f"md5:{download.md5}", path.name, scratch, downloader=downloader)
        except (OSError, ValueError) as error:  # a ValueError is a wrong checksum
            raise DrLabError(
                f"{download.url} could not be downloaded ({error}). "
                "Try again, or fetch it yourself and set data.root to the file."
            ) from None
        shutil.copyfile(file, path)  # pooch's file can be read by its owner alone, and colleagues share caches
