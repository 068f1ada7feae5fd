import random
from collections import Counter
from itertools import count, islice

from specdec.data.loops import is_loop


def test_loops_equal_a_count_of_every_run():
    rng, found = random.Random(0), Counter()
    for _ in range(300):
        unit, tokens = [rng.randrange(99999) for _ in range(rng.choice([1, 5, 31, 32, 40]))], []
        for _ in range(rng.randrange(6)):
            tokens += unit * rng.choice([1, 1, 7]) + [rng.randrange(99999)] * rng.randrange(2)
        runs = Counter(tuple(tokens[at : at + 32]) for at in range(len(tokens) - 31))
        assert is_loop(tokens) == (max(runs.values(), default=0) >= 4)
        found[is_loop(tokens)] += 1
    assert min(found[True], found[False]) > 50


def test_the_cap_is_a_loop_only_on_a_page():
    assert (is_loop(range(4095)), is_loop(range(4096))) == (False, True)
    assert not is_loop(range(20000), page=False)


def test_reasoning_that_comes_back_to_a_formula_is_no_loop_but_a_long_cycle_is():
    formula, fresh = list(range(40)), count(100)
    reasoning = [token for gap in (300, 700, 450, 900, 200) for token in [*formula, *islice(fresh, gap)]]
    assert is_loop(reasoning) and not is_loop(reasoning, page=False)
    assert is_loop(reasoning + list(islice(fresh, 1000)) * 4, page=False)
    assert is_loop(reasoning + [token for gap in (1, 5, 2, 3) for token in [*formula, *islice(fresh, gap)]], page=False)
