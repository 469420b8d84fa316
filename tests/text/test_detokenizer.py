"""Text from the packed table, against the tokenizers library."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sublet.text.detokenizer import Detokenizer
from tests.support.tokenizers import CONTROLS, STYLES, Packed, train

TEXTS = st.lists(
    st.text(max_size=8) | st.sampled_from([" ", "the ", "😀", "<think>", *CONTROLS]), max_size=8
).map("".join)
unhurried = settings(deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def styles(tmp_path_factory):
    pairs = {}
    for style in STYLES:
        folder, tokenizer = tmp_path_factory.mktemp(style), train(style)
        tokenizer.save(str(folder / "tokenizer.json"))
        pairs[style] = tokenizer, Packed(folder, folder / "store")
    return pairs


@pytest.mark.parametrize("style", STYLES)
@unhurried
@given(TEXTS)
def test_encoded_text_decodes_as_the_library_does(styles, style, text):
    tokenizer, packed = styles[style]
    tokens = tokenizer.encode(text).ids
    assert "".join(packed.pieces(tokens)) == tokenizer.decode(tokens)


@unhurried
@given(st.data())
def test_any_tokens_decode_as_the_library_does(styles, data):
    """Including broken characters, and ids that the tokenizer does not have."""
    tokenizer, packed = styles["byte-level"]
    tokens = data.draw(st.lists(st.integers(0, tokenizer.get_vocab_size() + 5)))
    assert "".join(packed.pieces(tokens)) == tokenizer.decode(tokens)


@pytest.mark.parametrize("style", STYLES)
def test_a_character_spread_over_tokens_comes_whole(styles, style):
    tokenizer, packed = styles[style]
    tokens = tokenizer.encode("😀", add_special_tokens=False).ids
    assert len(tokens) >= 4
    assert [piece for piece in packed.pieces(tokens) if piece] == ["😀"]


def test_a_continuation_keeps_its_first_space(styles):
    tokenizer, packed = styles["metaspace"]
    tokens = tokenizer.encode("the user").ids
    assert "".join(packed.pieces(tokens, continues_text=True)) == " the user"
    assert "".join(packed.pieces(tokens, continues_text=False)) == "the user"


@unhurried
@given(
    st.text("the é", max_size=30), st.lists(st.text("the é", min_size=1, max_size=4), max_size=3)
)
def test_the_text_ends_before_the_first_stop_string(styles, text, stop):
    tokenizer, packed = styles["byte-level"]
    tokens = tokenizer.encode(text).ids
    expected = text
    for count in range(len(tokens) + 1):
        so_far = tokenizer.decode(tokens[:count])
        if found := [so_far.index(string) for string in stop if string in so_far]:
            expected = so_far[: min(found)]
            break
    assert "".join(packed.pieces(tokens, stop)) == expected


def test_only_what_may_begin_a_stop_string_is_held_back(styles):
    tokenizer, packed = styles["byte-level"]
    detokenizer = Detokenizer(packed.vocabulary, ["XYZ"], True)
    pieces = [detokenizer.push(tokenizer.token_to_id(letter)) for letter in "aXYXY"]
    assert pieces == ["a", "", "", "XY", ""]
    assert (detokenizer.offset, detokenizer.matched, detokenizer.flush()) == (5, None, "XY")
