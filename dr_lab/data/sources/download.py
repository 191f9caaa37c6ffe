"""Fetches a public data set into the cache, once."""

import hashlib
import http.client
import urllib.parse
import urllib.request
from pathlib import Path

from dr_lab.base.cache import cached
from dr_lab.base.console import progress, say
from dr_lab.base.errors import DrLabError
from dr_lab.base.files import atomic
from dr_lab.base.keys import key_of
from dr_lab.config.data import Download


def fetch(download: Download) -> Path:
    name = Path(urllib.parse.urlsplit(download.url).path).name
    return cached("downloads", key_of(download.md5, name), lambda folder: _download(download, folder / name)) / name


def _download(download: Download, path: Path) -> None:
    say(f"Downloading {download.url}")
    mend = "Try again, or fetch it yourself and set data.root to the file."
    checksum = hashlib.md5(usedforsecurity=False)
    with atomic(path) as partial, partial.open("wb") as file:
        try:
            response = urllib.request.urlopen(download.url, timeout=60)
            with response, progress("Downloading (kB)", (response.length or 0) // 1000) as advance:
                while chunk := response.read(1 << 18):
                    file.write(chunk)
                    checksum.update(chunk)
                    advance(len(chunk) / 1000)
        except (OSError, http.client.HTTPException) as error:
            raise DrLabError(f"{download.url} could not be downloaded ({error}). {mend}") from None
        if checksum.hexdigest() != download.md5:
            raise DrLabError(f"{download.url} arrived with MD5 {checksum.hexdigest()}, not {download.md5}. {mend}")
