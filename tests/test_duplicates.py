from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from benchmarks.copies import CHANGES, augmented, moved, pictures, record, saved
from dr_lab.data.duplicates import find_duplicates
from dr_lab.data.fingerprints import FINGERPRINT
from dr_lab.data.neighbours import nearest
from dr_lab.data.sources.synthetic import _eye
from tests.helpers import picture


def texture(rng, shape=(120, 160), grain=2):
    noise = cv2.GaussianBlur(rng.normal(size=shape), (0, 0), grain)
    return 25 * noise / noise.std()


def rgb(grey):
    return np.dstack([(120 + grey).clip(0, 255).astype(np.uint8)] * 3)


def eyes(count, size, seed=0):
    rng = np.random.default_rng(seed)
    return [_eye(rng, 2, np.array((185.0, 90, 45)), size) for _ in range(count)]


def copies_in(images):
    return find_duplicates(np.arange(len(images)), np.array([record(image) for image in images]))


def groups(images):
    return len(set(copies_in(images).picture))


@pytest.fixture(scope="module")
def originals():
    rng = np.random.default_rng(0)
    return eyes(8, 300) + [rgb(texture(rng)) for _ in range(8)]


@pytest.mark.parametrize("change", CHANGES)
def test_each_kind_of_copy_joins_its_original_alone(originals, change):
    rng = np.random.default_rng(0)
    found = copies_in(originals + [saved(CHANGES[change](image, rng)) for image in originals])
    own, copied = found.picture.reshape(2, -1)
    assert len(set(own)) == len(originals) and (own == copied).all()
    if change in ("re-encoded", "60% size", "brightened"):
        assert not found.transformed.any()
    else:
        assert found.transformed.mean() > 0.7  # some are drawn to move by next to nothing


def test_many_copies_form_one_group_without_their_original(originals):
    rng = np.random.default_rng(0)
    copies = [augmented(image, rng) for image in originals[6:10] for _ in range(8)]
    twins = [saved(copy, quality) for copy in copies for quality in (75, 85, 95)]  # each other's nearest by far
    found = copies_in(twins).picture.reshape(4, -1)
    assert (found == found[:, :1]).all() and len(set(found[:, 0])) == 4


def test_a_squashed_copy_is_not_transformed(originals):
    found = copies_in([originals[-1], cv2.resize(originals[-1], (400, 100))])
    assert found.picture[0] == found.picture[1] and not found.transformed.any()


def test_tiny_images_are_found_enlarged_or_turned():
    tiny = picture(np.random.default_rng(0))
    assert groups([tiny, cv2.resize(tiny, (96, 96), interpolation=cv2.INTER_CUBIC), np.rot90(tiny).copy()]) == 1


@pytest.mark.parametrize("size", [28, 48, 128])
def test_different_eyes_stay_apart(size):
    assert groups(eyes(60, size)) == 60


def test_noise_and_flat_colours_stay_apart():
    rng = np.random.default_rng(0)
    flat = [np.full((side, side, 3), level, np.uint8) for side in (32, 200) for level in (0, 1, 90, 91, 255)]
    assert groups(flat + [picture(rng) for _ in range(100)]) == 110
    assert groups(flat) == 10


@pytest.mark.parametrize(("side", "stored"), [(160, 160), (28, 28), (28, 224)])
def test_near_mirror_images_stay_apart(side, stored):
    """Like knees: one anatomy in either hand, and a fine texture that is each one's own."""
    rng = np.random.default_rng(0)
    anatomy = texture(rng, (160, 160), 4)
    knees = [rgb(anatomy[:, ::hand] + 0.4 * texture(rng, (160, 160), 1.2)) for hand in (1, -1) * 5]
    knees = [cv2.resize(knee, (side, side), interpolation=cv2.INTER_AREA) for knee in knees]
    assert groups([cv2.resize(knee, (stored, stored), interpolation=cv2.INTER_CUBIC) for knee in knees]) == 10


def test_a_shared_label_joins_nothing():
    rng = np.random.default_rng(0)
    images = [rgb(0.1 * texture(rng, (200, 200))) for _ in range(6)]
    assert groups([cv2.putText(image, "AP 24", (40, 110), 0, 1.2, (240, 240, 240), 3) for image in images]) == 6


def test_extreme_shapes_and_counts():
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (500, 2), (2, 500), (1, 9000), (3, 3)]
    images = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    assert [groups(images[:count]) for count in range(6)] == list(range(6))


def test_identical_images_need_no_fingerprints():
    found = find_duplicates(np.array([b"b", b"a", b"b"]), None)
    assert found.picture[0] == found.picture[2] != found.picture[1] and not found.transformed.any()


def test_the_order_of_the_images_changes_nothing(originals):
    class Rows:
        """Offers only what a view on the cache does."""

        def __getitem__(self, rows):
            assert rows.dtype.kind == "i" and rows.ndim == 1
            return records[order[rows]]

    rng = np.random.default_rng(0)
    records = np.array([record(image) for image in originals + [moved(image, rng, 30) for image in originals[::2]]])
    order = rng.permutation(np.arange(30) % len(records))  # some twice
    plain, shuffled = find_duplicates(np.arange(len(records)), records), find_duplicates(order, Rows())
    assert (pictures(records)[order] == shuffled.picture).all() and len(set(shuffled.picture)) == len(originals)
    assert (plain.transformed[order] == shuffled.transformed).all()


def test_fingerprints_are_the_same_on_threads(originals):
    with ThreadPoolExecutor(4) as pool:
        records = np.array(list(pool.map(record, originals)))
    assert records.dtype == FINGERPRINT and records.tobytes() == b"".join(record(i).tobytes() for i in originals)


def test_the_trees_find_near_vectors_of_other_groups():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(3000, 64)) + rng.normal(0, 0.2, (2, 3000, 64))
    vectors = (127 * vectors / np.linalg.norm(vectors, axis=2, keepdims=True)).astype(np.int8).reshape(-1, 64)
    rows = np.arange(6000)
    assert np.mean(nearest(vectors, rows, 8, rng) == (rows + 3000) % 6000) > 0.99
    assert (nearest(vectors, rows % 3000, 1, rng) % 3000 != rows % 3000).all()
    assert (nearest(np.ones((2000, 64), np.int8), np.zeros(2000), 1, rng) == -1).all()


def test_two_eyes_behind_one_smear_stay_apart():
    rng = np.random.default_rng(0)
    smear, ramp = texture(rng, (128, 128), 2.5), np.linspace(-30, 30, 128)
    assert groups([rgb(0.5 * smear + 0.12 * texture(rng, (128, 128), 0.7) + side * ramp) for side in (1, -1)]) == 2
