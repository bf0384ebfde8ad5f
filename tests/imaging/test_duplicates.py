import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from kit.datasets.scan import components
from kit.imaging import duplicates


@settings(max_examples=10)
@given(st.integers(0, 999))
def test_few_pairs_link_the_same_films_as_all_pairs_do(seed):
    random = np.random.default_rng(seed)
    # Films that drift in small steps, so that copies are also linked through others.
    walks = random.normal(0, 20, (6, 1, 1024)) + random.normal(0, 7, (6, 15, 1024)).cumsum(axis=1)
    signatures = random.permutation(walks.reshape(-1, 1024))[:60].clip(-127, 127).astype(np.int8)
    unit = signatures / np.linalg.norm(signatures, axis=1, keepdims=True)
    count, expected = connected_components(unit @ unit.T > 0.85)
    pairs = duplicates.find_copies(signatures)
    assert (components(60, np.array(pairs)) == expected).all()
    assert len(pairs) == 60 - count


def test_thousands_of_copies_of_a_film_take_a_pair_each():
    films = np.random.default_rng(0).integers(-127, 128, (2, 1024), np.int8)
    pairs = np.array(duplicates.find_copies(np.tile(films, (1100, 1))))
    assert len(pairs) == 2198 and (components(2200, pairs) == np.arange(2200) % 2).all()
