"""Finds copies of one picture, also re-encoded or resized, in time that grows with their number."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SAME_PICTURE = 0.85  # correlation of the fine patterns; docs/audit.md has the errors on each side of it
SKETCH_BITS = 512
MOST_BITS_APART = 125  # a correlation of 0.85 changes 90 ± 9 of them
ORDERINGS = 96
NEIGHBOURS = 8
CHUNK = 4096


def joined(*labellings: np.ndarray) -> np.ndarray:
    """Groups rows that share a label in any of the labellings, directly or through other rows."""
    links = []
    for labelling in labellings:
        _, first, inverse = np.unique(labelling, return_index=True, return_inverse=True)
        links.append(np.stack([np.arange(len(labelling)), first[inverse]]))
    return _components(len(labellings[0]), np.hstack(links))


def find_copies(contents: np.ndarray, details: np.ndarray | None) -> np.ndarray:
    """A number for each image, equal for copies. Without `details`, only identical images are copies."""
    _, first, inverse = np.unique(contents, return_index=True, return_inverse=True)
    return inverse if details is None else _near_copies(details[first])[inverse]


def unit_patterns(details: np.ndarray) -> np.ndarray:
    patterns = details.astype(np.float32)
    patterns -= patterns.mean(1, keepdims=True)
    return patterns / (np.linalg.norm(patterns, axis=1, keepdims=True) + 1e-6)


def _near_copies(details: np.ndarray) -> np.ndarray:
    """Locality-sensitive hashing: alike patterns lie on the same side of most random planes,
    so sorting by a few of those sides makes them neighbours in some of the orderings."""
    rng = np.random.default_rng(0)
    planes = rng.standard_normal((details.shape[1], SKETCH_BITS), np.float32)
    sides = np.vstack(
        [unit_patterns(chunk) @ planes > 0 for chunk in np.split(details, range(CHUNK, len(details), CHUNK))]
    )
    sketches = np.packbits(sides, axis=1).view(np.uint64)
    by_plane = np.ascontiguousarray(sides.T)
    has_pattern = np.flatnonzero(details.any(1))
    picture = np.arange(len(details))
    for _ in range(ORDERINGS):
        code = np.packbits(by_plane[rng.choice(SKETCH_BITS, 24, replace=False)], axis=0)
        order = has_pattern[np.lexsort(code[:, has_pattern])]
        ordered = np.ascontiguousarray(sketches[order].T)
        pairs = []
        for gap in range(1, NEIGHBOURS + 1):
            apart = np.bitwise_count(ordered[:, gap:] ^ ordered[:, :-gap]).sum(0, dtype=np.uint16)
            near = np.flatnonzero(apart <= MOST_BITS_APART)
            pairs.append(np.stack([order[near], order[near + gap]]))
        candidates = np.hstack(pairs)
        candidates = candidates[:, picture[candidates[0]] != picture[candidates[1]]]
        for chunk in np.split(candidates, range(CHUNK, candidates.shape[1], CHUNK), axis=1):
            alike = (unit_patterns(details[chunk[0]]) * unit_patterns(details[chunk[1]])).sum(1) >= SAME_PICTURE
            if alike.any():
                picture = _components(len(picture), picture[chunk[:, alike]])[picture]
    return picture


def _components(count: int, links: np.ndarray) -> np.ndarray:
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return connected_components(graph, directed=False)[1]
