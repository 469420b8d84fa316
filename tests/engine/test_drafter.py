"""What the drafter proposes, and how it learns what to expect."""

from array import array

from sublet import limits
from sublet.allocator.cache.history import END
from sublet.engine.drafter import Drafter


def proposed(tokens, history=()):
    return Drafter(tokens).propose(array("i", history)).tokens


def test_the_longest_match_is_followed_wherever_it_stands():
    assert proposed([1, 2, 3, 4, 9, 2, 5, 6, 1, 2]) == [3, 4, 9, 2, 5, 6, 1, 2]
    assert proposed([2, 5, 1, 2], [8, 1, 2, 7, 7, END, 3]) == [7, 7]
    assert proposed([*range(100), 0]) == [*range(1, 1 + limits.MAX_DRAFT_TOKENS)]
    assert proposed([1]) == proposed([1, 2], [4, 2, END, 3]) == []


def test_equal_matches_vote():
    assert proposed([1], [1, 5, 6, END, 1, 5, 7, END, 1, 4, END]) == [5, 7]


def test_chances_follow_how_the_request_s_guesses_have_fared():
    def chance_after(answer):
        drafter = Drafter([*range(100), 0])
        for token in answer:
            drafter.propose(None)
            drafter.extend([token])
        return drafter.propose(None).chances[0]

    assert chance_after(range(1, 40)) > 0.9
    assert chance_after(range(2, 80, 2)) < 0.05
