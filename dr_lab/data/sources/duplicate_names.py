"""Tells from their names which files an augmenter made from one picture."""

import re

import pandas as pd

from dr_lab.data.sources.image_files import bare_id

MOST_COPIES = 100  # a name that more files share is a counter that stands still, as Keras writes it
_ROBOFLOW = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-z]+")
_AUGMENTOR = re.compile(r".*?_original_(.+?)\.[a-z]{3,4}_[0-9a-f-]{36}")
_CHANGES = r"aug|augment|augmented|augmentation|[hv]?flip|flipped|mirror|mirrored|rot|rotate|rotated|zoom|zoomed|copy"
_PREFIX = re.compile(rf"(?:{_CHANGES})\d*[ _-]+(?:of )?(.+)")
_SUFFIX = re.compile(rf"(.+?)(?:[ _-]+\(?(?:{_CHANGES})(?:[ _-]*\(?(?:\d+|[hv]|lr|ud))?\)?)+")


def published_name(stem: str) -> str:
    """Without what Roboflow adds to every file, be it augmented or not."""
    while found := _ROBOFLOW.fullmatch(stem):
        stem = found[1]
    return stem


def name_without_marks(stem: str) -> str:
    """Also without a mark such as `_aug2` at its end."""
    found = _SUFFIX.fullmatch(name := published_name(stem))
    return found[1] if found else name


def _possible_sources(stem: str) -> list[str]:
    """Empty for a name that does not look like a duplicate's."""
    if found := _AUGMENTOR.fullmatch(stem) or _SUFFIX.fullmatch(stem):
        return [found[1]]
    if not (found := _PREFIX.fullmatch(stem)):
        return []
    # The augmenter's counter may stand before the source's name or after it.
    rest = found[1]
    return [rest, re.sub(r"^\d+[ _-]+", "", rest), re.sub(r"[ _-]+\d+$", "", rest)]


def sources_by_name(images: pd.Series, scopes: pd.Series) -> tuple[pd.Series, pd.Series]:
    """A name that the duplicates of one picture share, and whether each file looks like an augmenter's.

    Names count only within a scope, such as a class, since folders number their files alike.
    """
    stems = [bare_id(image).rpartition("/")[2] for image in images]
    names = list(map(published_name, stems))
    options = list(map(_possible_sources, names))
    originals = {
        (scope, name) for scope, name, candidates in zip(scopes, names, options, strict=True) if not candidates
    }

    def source(scope: str, name: str, candidates: list[str]) -> str:
        present = [option for option in candidates if (scope, option) in originals]
        named = [option for option in candidates if re.search(r"\d", option) and re.search(r"[^\W\d_]", option)]
        return next(iter(present or sorted(named, key=len) or candidates), name)

    sources = scopes + "/" + pd.Series(list(map(source, scopes, names, options)), images.index, dtype=str)
    is_named = pd.Series(list(map(bool, options)), images.index)
    is_marked = is_named | pd.Series(list(map(str.__ne__, stems, names)), images.index)
    sizes = sources.map(sources.value_counts())
    is_family = is_marked.groupby(sources).transform("any") & (sizes > 1) & (sizes <= MOST_COPIES)
    return sources.where(is_family, "alone/" + images.index.astype(str)), is_named | (is_marked & is_family)
