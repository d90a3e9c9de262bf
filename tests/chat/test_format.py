import tracemalloc
from itertools import compress

import numpy as np
import pytest

from k3.chat import FILES, ChatFormat
from k3.errors import UserError
from k3.records.message import Image, Message, ToolCall

ASK = Message("user", "Rain?")


def test_each_piece_is_tokenised_alone(chat, tokens_of):
    rendered = chat.render([Message("user", ("the ", "argu", "ment"))], effort=None, prompt=False)
    assert rendered.tokens == tokens_of('<message| role|="|user|">the |argu|ment</message>$')
    assert rendered.tokens != tokens_of('<message role="user">the argument</message>$')


@pytest.mark.parametrize(
    ("thinking", "sampled"),
    [
        (True, "Hm.</think><response>No.</response></message>$"),
        (False, "No.</response></message>$"),
    ],
)
def test_mask_covers_exactly_what_the_assistant_samples(chat, tokens_of, thinking, sampled):
    reply = Message("assistant", "No.", "Hm.")
    rendered = chat.render([ASK, reply, ASK, reply], thinking=thinking)
    prompt = chat.render([ASK], thinking=thinking).tokens

    assert len(rendered.mask) == len(rendered.tokens)
    assert list(compress(rendered.tokens, rendered.mask)) == tokens_of(sampled) * 2
    assert rendered.mask.index(True) == len(prompt)


@pytest.mark.parametrize("thinking", [True, False])
def test_continuation_extends_a_trajectory_to_the_whole_rendering(chat, thinking):
    reply = Message("assistant", "", "Hm.", (ToolCall("f", {}, "a"), ToolCall("g", {}, "b")))
    answers = [Message("tool", "G", tool_call_id="b"), Message("tool", "F", tool_call_id="a"), ASK]
    so_far = chat.render([ASK, reply], thinking=thinking, prompt=False)
    rest = chat.continuation(reply, answers, thinking=thinking)
    whole = chat.render([ASK, reply, *answers], thinking=thinking)

    assert so_far.tokens + rest.tokens == whole.tokens
    assert rest.mask == [False] * len(rest.tokens)


def test_placeholders_are_expanded_and_images_listed_in_order(chat, tokenizer):
    wide, small = (Image(np.zeros((1, h, w, 3), np.uint8)) for h, w in [(30, 60), (8, 8)])
    rendered = chat.render([Message("user", (wide, "?")), Message("tool", (small,), name="see")])

    assert rendered.images == [wide, small]
    assert rendered.tokens.count(tokenizer.media_pad) == 2 * 3 + 1
    begin, content, end, pad = (tokenizer.bos + offset for offset in range(18, 22))
    assert chat.image(wide) == [begin, *tokenizer.encode("image 60x30"), content, *[pad] * 6, end]


def test_placeholder_in_a_reply_is_not_a_target(chat, tokenizer):
    image = Image(np.zeros((1, 30, 30, 3), np.uint8))
    rendered = chat.render([Message("assistant", ("See", image, "it."))], prompt=False)
    start = rendered.mask.index(True)
    assert rendered.mask[start:] == [t != tokenizer.media_pad for t in rendered.tokens[start:]]


def test_changing_a_result_does_not_change_the_next(chat):
    first = chat.render([ASK]).tokens
    expected = list(first)
    first.clear()
    assert chat.render([ASK]).tokens == expected


def test_memory_stays_bounded_over_many_distinct_messages(tokenizer, monkeypatch):
    monkeypatch.setattr("k3.chat.format._CACHED_CHARACTERS", 1000)
    chat = ChatFormat(tokenizer, "short")
    before = chat.render([ASK])
    tracemalloc.start()
    for number in range(300):
        chat.render([Message("user", f"{number} " * 50)])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert kept < 100_000
    assert chat.render([ASK]) == before


def test_saved_format_keeps_its_bodies_and_defaults_to_official(chat, tokenizer, tmp_path):
    short = ChatFormat(tokenizer, "short")
    short.save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == set(FILES)
    assert ChatFormat.load(tmp_path).render([ASK]) == short.render([ASK]) != chat.render([ASK])

    (tmp_path / "chat_format.json").unlink()
    assert ChatFormat.load(tmp_path).render([ASK]) == chat.render([ASK])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "cannot be read as JSON"),
        ("[]", "version: this k3 reads 1"),
        ('{"version": 2, "bodies": "short"}', "version: this k3 reads 1, got 2"),
        ('{"version": 1, "bodies": "long"}', "bodies: expected official or short"),
    ],
)
def test_bad_settings_are_refused_by_name(chat, tmp_path, text, cause):
    chat.save(tmp_path)
    (tmp_path / "chat_format.json").write_text(text)
    with pytest.raises(UserError, match=rf"chat_format\.json: {cause}"):
        ChatFormat.load(tmp_path)
