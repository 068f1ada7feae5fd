import pytest

from specdec.data.filters import SeenPrompts, repeats_itself

SHORT = "Write a poem about rain."
LONG = "Anna has 12 apples and gives 5 of them to her brother. How many are left?"


@pytest.mark.parametrize(
    ("prompt", "is_seen"),
    [
        ("About RAIN, write a poem!", True),
        ("Write a poem about snow.", False),
        (LONG.replace("Anna", "Rosa"), True),
        (LONG.replace("her", "her little"), True),
        (LONG.replace("of them", "them"), True),
        (LONG.replace("12", "30").replace("5", "7"), False),
    ],
)
def test_near_duplicates(prompt, is_seen):
    seen = SeenPrompts([SHORT])
    seen.add(LONG)
    assert (prompt in seen) == is_seen


def test_a_loop_repeats_itself_but_examples_do_not():
    assert repeats_itself("Tell me why " + "it is so and " * 6)
    assert not any(map(repeats_itself, ["Why?", LONG, "".join(f">>> double({n}) == {2 * n}\n" for n in range(9))]))
