"""Hiding control tokens' spellings, whatever they are."""

import random

from sublet.text.controls import BREAK, Controls


def test_every_spelling_is_broken_and_nothing_else_is():
    rng = random.Random(0)

    def word(least, most):
        return "".join(rng.choices("<>|]^\\a-", k=rng.randint(least, most)))

    broken = 0
    for _ in range(500):
        spellings, text = [word(2, 4) for _ in range(rng.randint(0, 30))], word(0, 60)
        expected = "".join(
            letter + BREAK * text.startswith(tuple(spellings), at) for at, letter in enumerate(text)
        )
        assert Controls(spellings).hide({text: [text, 1]}) == {expected: [expected, 1]}
        assert not any(spelling in expected for spelling in spellings)
        broken += expected != text
    assert broken > 200
