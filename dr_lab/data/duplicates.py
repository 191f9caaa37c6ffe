"""Finds duplicates, also those that were re-encoded or augmented, in time that grows about as their number does."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dr_lab.data.alignment import even_and_odd, fitted_warp, frame_warp, moves
from dr_lab.data.fingerprints import KEYPOINTS
from dr_lab.data.neighbours import nearest

ROUNDS = 4
DIMENSIONS = 64
CHUNK = 512


class Fingerprints(Protocol):
    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


class Duplicates(NamedTuple):
    picture: np.ndarray  # a number for each image, equal for duplicates
    transformed: np.ndarray  # whether a mirror, turn, shift or zoom lies between the image and one of its duplicates


class _Search(NamedTuple):
    describe: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # records to vectors, and whose each one is
    align: Callable[[np.ndarray, np.ndarray], np.ndarray | None]
    trees: int
    least_votes: int


def joined(*labellings: np.ndarray) -> np.ndarray:
    """Groups rows that share a label in any of the labellings, directly or through other rows."""
    links = []
    for labelling in labellings:
        _, first, inverse = np.unique(labelling, return_index=True, return_inverse=True)
        links.append(np.stack([np.arange(len(labelling)), first[inverse]]))
    return _components(len(labellings[0]), np.hstack(links))


def find_duplicates(contents: np.ndarray, fingerprints: Fingerprints | None) -> Duplicates:
    """Without `fingerprints`, only identical images are duplicates."""
    # From here on the images are in the order of their digests, so the order given changes nothing.
    _, first, inverse = np.unique(contents, return_index=True, return_inverse=True)
    if fingerprints is None or len(first) < 2:
        return Duplicates(inverse, np.zeros(len(inverse), bool))
    picture, moved = np.arange(len(first)), np.zeros(len(first), bool)
    rng = np.random.default_rng(0)
    # Whole frames find mirrors and quarter turns at any aspect, also in pictures too plain for keypoints.
    for search in (_Search(_frame_vectors, frame_warp, 8, 1), _Search(_keypoint_vectors, fitted_warp, 2, 3)):
        vectors, owners = _embedded(fingerprints, first, search)
        tried = np.empty(0, np.int64)
        # Each round looks past the duplicates found so far, which would otherwise take all of an image's votes.
        for _ in range(ROUNDS):
            neighbours = nearest(vectors, picture[owners], search.trees, rng)
            codes = _most_voted(owners, neighbours, len(first), search.least_votes, tried)
            tried = np.concatenate([tried, codes])
            pairs = np.stack(np.divmod(codes, len(first)))
            same, moving = _verified(fingerprints, first[pairs], search)
            moved[pairs[:, moving]] = True
            picture = _components(len(first), picture[pairs[:, same]])[picture]
    return Duplicates(picture[inverse], np.isin(picture, picture[moved])[inverse])


def _frame_vectors(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mirror changes only the signs of a cosine transform, and a quarter turn transposes it too."""
    owners = np.flatnonzero(records["middle"].any((1, 2)))
    spectra = np.abs(dctn(records["middle"][owners].astype(np.float32), axes=(1, 2), norm="ortho")[:, :16, :16])
    transposed = spectra.swapaxes(1, 2)
    return (np.triu(spectra + transposed) + np.tril(np.abs(spectra - transposed))).reshape(-1, 256), owners


def _keypoint_vectors(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    present = np.arange(KEYPOINTS) < records["count"][:, None]
    even, odd = even_and_odd(records["descriptors"][present])
    return np.hstack([even, np.abs(odd)]), np.nonzero(present)[0]


def _embedded(fingerprints: Fingerprints, rows: np.ndarray, search: _Search) -> tuple[np.ndarray, np.ndarray]:
    """The rows' vectors on their principal axes, a byte for each so that millions fit in memory, and their owners."""
    sample = search.describe(fingerprints[rows[:: len(rows) // (2 * CHUNK) + 1]])[0].astype(float)
    mean = sample.sum(0) / max(len(sample), 1)
    axes = np.linalg.eigh((sample - mean).T @ (sample - mean))[1][:, -DIMENSIONS:]
    parts, owners = [], []
    for start in range(0, len(rows), CHUNK):
        vectors, owner = search.describe(fingerprints[rows[start : start + CHUNK]])
        vectors = (vectors - mean) @ axes
        parts.append((127 * vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)).round().astype(np.int8))
        owners.append(start + owner)
    return np.vstack(parts), np.concatenate(owners)


def _most_voted(owners: np.ndarray, neighbours: np.ndarray, count: int, least: int, tried: np.ndarray) -> np.ndarray:
    """Each image's untried pair that has the most neighbouring vectors, coded as `lower * count + higher`."""
    one, other = owners[neighbours >= 0], owners[neighbours[neighbours >= 0]]
    codes, votes = np.unique(np.minimum(one, other) * count + np.maximum(one, other), return_counts=True)
    codes, votes = codes[votes >= least], votes[votes >= least]
    ranked = codes[np.argsort(-votes, kind="stable")]
    ranked = ranked[~np.isin(ranked, tried)]
    first_seen = np.unique(np.stack(np.divmod(ranked, count), 1), return_index=True)[1]
    return np.unique(ranked[first_seen // 2])


def _verified(fingerprints: Fingerprints, pairs: np.ndarray, search: _Search) -> tuple[np.ndarray, np.ndarray]:
    """Which pairs of rows are duplicates, and which are duplicates that were moved."""
    same, moving = np.zeros((2, pairs.shape[1]), bool)
    for number, (one, other) in enumerate(_records(fingerprints, pairs)):
        if (warp := search.align(one, other)) is not None:
            same[number], moving[number] = True, moves(warp)
    return same, moving


def _records(fingerprints: Fingerprints, pairs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for start in range(0, pairs.shape[1], CHUNK):
        yield from zip(*(fingerprints[rows] for rows in pairs[:, start : start + CHUNK]), strict=True)


def _components(count: int, links: np.ndarray) -> np.ndarray:
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return connected_components(graph, directed=False)[1]
