import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.text.vocabularies import byte_tokenizer, real_tokenizer
from tritwise.text.reader import ReplyForm, ReplyReader, Scanner
from tritwise.text.reply import ToolCall
from tritwise.text.tools import parse_tool_call

BYTES = byte_tokenizer()
TOOLS = {"add": {"parameters": {"properties": {"a": {"type": "integer"}, "note": {"type": "string"}}}}}
CHAT = ReplyForm(may_reason=True, tools=TOOLS)


def deltas(tokens, tokenizer=BYTES, stops=(), form=None):
    reader, found = ReplyReader(tokenizer, stops, form), []
    for token in tokens:
        found.append(reader.read(token))
        if reader.stopped:
            return found
    return [*found, reader.flush()]


def parts(text, form=CHAT, stops=()):
    """The same, whether the tags come as single tokens or letter by letter."""
    results = []
    for tokens in BYTES.encode(text), BYTES.encode(BYTES.quote(text)):
        texts, thoughts, calls = zip(*deltas(tokens, BYTES, stops, form), strict=True)
        results.append(("".join(thoughts), "".join(texts), [call for some in calls for call in some]))
    assert results[0] == results[1]
    return results[0]


@given(st.text())
def test_pieces_are_whole_characters(text):
    pieces = [delta.text for delta in deltas(BYTES.encode(BYTES.quote(text)))]
    assert [piece for piece in pieces if piece] == list(text)


def test_broken_bytes_are_replaced_and_a_cut_character_is_left_out():
    llama = BYTES.encode("🦙")
    assert "".join(delta.text for delta in deltas(llama[:2] + BYTES.encode("a") + llama[:3])) == "\ufffda"


def test_sentence_piece_keeps_the_space_of_a_continuation_but_not_of_a_turn():
    tokenizer = real_tokenizer("llama-spm")
    tokens = tokenizer.encode("Hello 🦙 world")
    assert "".join(delta.text for delta in deltas(tokens, tokenizer)) == " Hello 🦙 world"
    assert "".join(delta.text for delta in deltas(tokens, tokenizer, form=ReplyForm())) == "Hello 🦙 world"


@given(
    st.lists(st.text("ab", max_size=3), max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
)
def test_scanning_does_not_depend_on_how_the_text_is_cut(pieces, marks):
    whole = expected = "".join(pieces)
    for end in range(len(whole), 0, -1):
        if ending := [mark for mark in marks if whole[:end].endswith(mark)]:
            expected = whole[: end - max(map(len, ending))]
    scanner, passed = Scanner(*marks), ""
    for piece in pieces:
        text, mark, _ = scanner.feed(piece)
        passed += text
        if mark:
            break
    assert passed + scanner.flush() == expected


def test_text_is_held_back_only_while_it_may_be_a_stop():
    pieces = [delta.text for delta in deltas(BYTES.encode("aENxEND!"), stops=["END"])]
    assert pieces == ["a", "", "", "ENx", "", "", ""]


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>\nHm.\n</think>\n\nYes.\n\nNo.\n", "Hm.", "Yes.\n\nNo.\n"),
        ("<think>\n\n</think>\n\nYes.", "", "Yes."),
        ("<think>\nCut o", "Cut o", ""),
        ("Write <think> and </think>.", "", "Write <think> and </think>."),
        ("<thin", "", "<thin"),
        ("  indented", "", "  indented"),
    ],
)
def test_reasoning_is_kept_apart(text, reasoning, answer):
    assert parts(text) == (reasoning, answer, [])


def test_reasoning_that_the_prompt_opened_ignores_stop_strings():
    form = ReplyForm(may_reason=True, in_reasoning=True)
    assert parts("One. Two.\n</think>\n\nThree. Four.", form, stops=["."]) == ("One. Two.", "Three", [])


def test_tool_calls_in_both_spellings():
    text = (
        'Adding.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>\n<tool_call>\n'
        "<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=note>\n3\n</parameter>\n</function>\n</tool_call>"
    )
    assert parts(text) == ("", "Adding.", [ToolCall("add", {"a": 1}), ToolCall("add", {"a": 2, "note": "3"})])
    assert parts(text, ReplyForm(may_reason=True)) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"enum": ["1", "2"]}, "1"),
        ({"oneOf": [{"const": "1"}]}, "1"),
        ({"anyOf": [{"$ref": "#/$defs/Size"}, {"type": "null"}]}, "1"),
        ({"enum": [1, 2]}, 1),
        ({"$ref": "#/properties/a"}, 1),
    ],
)
def test_a_parameter_that_is_text_stays_text(schema, value):
    tools = {"f": {"parameters": {"properties": {"a": schema}, "$defs": {"Size": {"type": "string"}}}}}
    assert parse_tool_call("<function=f><parameter=a>1</parameter></function>", tools).arguments == {
        "a": value
    }


@pytest.mark.parametrize(
    "rest",
    [
        '{"name": "add", "argum',
        "{oops}</tool_call>\nSorry.",
        '{"name": "unknown"}</tool_call>',
        '{"name": "add", "arguments": [1]}</tool_call>',
    ],
)
def test_what_is_not_a_call_stays_text(rest):
    assert parts("So\n<tool_call>" + rest) == ("", "So\n<tool_call>" + rest, [])


FRAGMENTS = [
    "<function=",
    "add",
    ">",
    "<parameter=",
    "a",
    "</parameter>",
    "</function>",
    "\n",
    "[" * 2000,
    "1",
]


@given(st.lists(st.sampled_from([*FRAGMENTS, '{"name":', '"add"', "}", ',"arguments":']), max_size=9))
def test_the_call_parser_takes_anything(fragments):
    call = parse_tool_call("".join(fragments), TOOLS)
    assert call is None or (call.name == "add" and isinstance(call.arguments, dict))
