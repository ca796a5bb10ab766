import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline.data.read.faults import MAX_CHARACTERS, MAX_MESSAGES, MAX_NESTING, Unusable
from draftline.data.read.layouts import Columns, recognise
from draftline.data.tokenise import Tokeniser
from tests.data.chats import WEATHER, assistant, call, chat_for, conversation, supervised_text, user

SYSTEM = {"role": "system", "content": "S"}
EXCHANGE = [user("Q"), assistant("A")]


def read(record, **columns):
    return recognise(json.dumps(record), Columns(**columns))[0]


def trained(record, name=None):
    chat = chat_for(name)
    return supervised_text(chat, Tokeniser(chat, Columns(), 10_000).tokenise(json.dumps(record))[0].documents)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": EXCHANGE, "prompt": "Q"},
        EXCHANGE,
        {"messages": json.dumps(EXCHANGE)},
        {"messages": repr(EXCHANGE)},
        {"conversation": "c-17", "turns": 1, "prompt": "Q", "response": "A"},
        {"Messages": [{"Role": "USER", "Content": "Q"}, {"ROLE": " Assistant", "CONTENT": "A"}]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"conversation": [user([{"type": "text", "text": "Q"}]), assistant([{"type": "text", "value": "A"}])]},
        {"dialog": ["Q", "A"]},
        {"instruction": "Q", "input": "", "output": "A"},
        {"instruction": "Q", "context": "", "response": "A", "category": "open_qa"},
        {"prompt": "Q", "completion": "A"},
        {"prompt": [user("Q")], "completion": [assistant("A")]},
        {"question": "Q", "answer": "A"},
        {"query": "Q", "response": "A", "answer": None},
        {"problem": "Q", "solution": "A"},
        {"input": "Q", "output": "A"},
        {"inputs": "Q", "targets": "A"},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": EXCHANGE, "rejected": [user("Q"), assistant("B")]},
        {"chosen": EXCHANGE, "rejected": [user("Q"), assistant("B")]},
        {"messages": [user("Q")], "response": "A"},
    ],
    ids=str,
)
def test_every_spelling_gives_the_same_exchange(record):
    assert read(record).messages == EXCHANGE
    assert trained(record) == [["A<|im_end|>"]]


def test_alpaca_with_input_system_and_history():
    record = {"system": "S", "history": [["q", "a"]], "instruction": "Add", "input": "1, 2", "output": 3}
    assert read(record).messages == [SYSTEM, user("q"), assistant("a"), user("Add\n\n1, 2"), assistant("3")]


@pytest.mark.parametrize("record", ["Q", {"prompt": "Q"}, {"prompt": "Q", "response": ""}, {"turns": ["Q", "More"]}])
def test_prompts_alone(record):
    assert read(record).is_unanswered()
    assert read(record).prompt() == [user("Q")]


def test_a_column_that_may_hold_the_answer_is_named():
    assert recognise({"prompt": "Q", "gold": "A"}, Columns())[1] == "prompt alone (not read: gold)"


def test_flags_settle_what_is_ambiguous_or_unknown():
    record = {"prompt": "other", "Question": "Q", "solution": "A", "answer": "4"}
    with pytest.raises(Unusable, match="`prompt` or `question` with --prompt-column"):
        read(record)
    with pytest.raises(Unusable, match="`answer` or `solution` with --answer-column"):
        read(record, prompt="question")
    assert read(record, prompt="Question", answer="solution").messages == EXCHANGE
    assert read({"log": EXCHANGE}, prompt="log").messages == EXCHANGE
    with pytest.raises(Unusable, match="no column `gold`"):
        read(record, prompt="question", answer="gold")


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": "0"}, {"loss_weight": 0.0}, {"loss": False}])
def test_a_turn_of_no_weight_is_context(mark):
    messages = [user("Q"), assistant("skip", **mark), user("Q"), assistant("A", weight=1)]
    assert trained({"messages": messages}) == [["A<|im_end|>"]]


ARGUMENTS = {"name": "weather", "arguments": {"city": "Oslo"}}
RESULT = {"role": "tool", "content": "RAIN"}


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [user("Q"), {"role": "assistant", "tool_calls": [call()]}, RESULT, assistant("A")],
            "tools": [{"type": "function", "function": WEATHER}],
        },
        {
            "messages": [
                user("Q"),
                assistant(None, function_call=call()["function"]),
                {"role": "function", "name": "weather", "content": "RAIN"},
                assistant("A"),
            ],
            "functions": [WEATHER],
        },
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": json.dumps(ARGUMENTS)},
                {"from": "observation", "value": "RAIN"},
                {"from": "gpt", "value": "A"},
            ],
            "tools": json.dumps([WEATHER]),
        },
        {
            "messages": [
                user("Q"),
                assistant([{"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}]),
                user([{"type": "tool_result", "tool_use_id": "1", "content": "RAIN"}]),
                assistant("A"),
            ],
            "tools": [WEATHER],
        },
    ],
    ids=["tools", "functions", "sharegpt", "parts"],
)
def test_every_spelling_of_a_tool_call(record):
    called = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
    assert trained(record, "qwen2_5") == [[called, "A<|im_end|>"]]
    assert read(record).tools == [{"type": "function", "function": WEATHER}]
    assert (read(record).messages[2]["role"], read(record).messages[2]["content"]) == ("tool", "RAIN")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("Q"), assistant("A", reasoning="R")]},
        {"messages": [user("Q"), assistant("A", thinking="R")]},
        {"messages": [user("Q"), assistant([{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}])]},
        {"messages": [user("Q"), assistant([{"type": "thinking", "thinking": "R"}, "A"])]},
        {"question": "Q", "reasoning": "R", "answer": "A"},
    ],
)
def test_every_spelling_of_reasoning(record):
    assert trained(record, "qwen3") == [["<think>\nR\n</think>\n\nA<|im_end|>"]]


@pytest.mark.parametrize(
    "more",
    [
        {"loss_mask": [0, 0, 1, 1]},
        {"labels": [-100, -100, 66, 258]},
        {"input_ids": [64, 65, 66, 258, 0], "completion_mask": [0, 0, 1, 1, 1], "attention_mask": [1, 1, 1, 1, 0]},
    ],
)
def test_token_ids_with_a_mask(more):
    assert trained({"input_ids": [64, 65, 66, 258], **more}) == [["c<|im_end|>"]]


@pytest.mark.parametrize("values", [("", json.dumps(ARGUMENTS)), (json.dumps(ARGUMENTS), "")])
def test_an_empty_call_beside_another_adds_nothing(values):
    calls = [{"from": "function_call", "value": value} for value in values]
    expected = assistant("", tool_calls=[{"type": "function", "function": ARGUMENTS}])
    assert read({"messages": [user("Q"), *calls]}).messages == [user("Q"), expected]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (5, "not a JSON object"),
        ({"text": "Q"}, "name one with --prompt-column"),
        ({"messages": [{"role": "narrator", "content": "Q"}]}, "unknown role"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "cat.png"}}]), assistant("A")]}, "image"),
        ({"messages": EXCHANGE, "images": ["cat.png"]}, "image"),
        ({"messages": [user(None), assistant("A")]}, "no content"),
        ({"messages": [user("Q"), assistant("")]}, "nothing to supervise"),
        ({"messages": [user("Q"), assistant("A", weight=0)]}, "nothing to supervise"),
        ({"messages": [user("Q"), assistant("A", weight=float("nan"))]}, "weight is not a number"),
        ({"messages": [user("Q"), assistant("\ud800")]}, "not valid Unicode"),
        ({"messages": [user("Q"), assistant("", function_call={"name": "f", "arguments": "{"})]}, "broken arguments"),
        ({"messages": EXCHANGE * (MAX_MESSAGES // 2 + 1)}, "over 1,000 messages"),
        ({"prompt": "Q", "Prompt": "other"}, "differ only in spelling"),
        ({"prompt": "Q", "answer": ["A", "B"]}, "several answers"),
        ({"prompt": "Q" * 10_000, "answer": "A"}, "no answer within --max-length"),
        ({"prompt": "Q" * MAX_CHARACTERS}, "record over 4,194,304 characters"),
        ({"prompt": "Q", "more": nested(MAX_NESTING)}, "nested over 64"),
        ({"input_ids": [1, 2]}, "without `loss_mask`"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "differ in length"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "`labels` are not"),
        ({"input_ids": [1, 9999], "loss_mask": [1, 1]}, "outside the target's vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_has_its_reason(record, reason):
    with pytest.raises(Unusable, match=reason):
        trained(record)


def test_the_nesting_limit_is_exact_and_needs_no_deep_recursion():
    assert read({"prompt": "Q", "more": nested(MAX_NESTING - 1)}).messages == [user("Q")]
    with pytest.raises(Unusable, match="nested over 64"):
        recognise("[" * 1_000_000, Columns())


def test_a_conversation_is_read_back_from_its_own_record():
    messages = SYSTEM, user("Q"), assistant("", tool_calls=[call()], weight=0), RESULT, assistant("A", thinking="R")
    first = conversation(*messages, tools=[WEATHER], source="s", finish_reason="length", chat_template_kwargs={"a": 1})
    assert read(first.to_record()) == first


WORDS = st.sampled_from(
    "messages conversations turns role from content value type text prompt instruction input output chosen history "  # noqa: SIM905
    "system tools tool_calls function name arguments weight reasoning user assistant tool function_call tool_result "
    "input_ids labels loss_mask token_ids token_check chat_template_kwargs".split()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | WORDS | st.sampled_from(["", "[", "[{}]", "<think>"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = st.dictionaries(WORDS, VALUES, max_size=2)


@given(FIELDS, FIELDS, FIELDS, st.booleans())
def test_any_record_gives_documents_or_a_reason(top, first, second, is_chat):
    record = {"messages": [user("Q") | first, assistant("A") | second]} if is_chat else {"prompt": "Q"} | first
    try:
        result, *_ = Tokeniser(chat_for("qwen3"), Columns(), 500).tokenise(json.dumps(record | top))
    except Unusable as fault:
        assert fault.reason
    else:
        assert result.documents
        assert all(0 < len(one.tokens) == len(one.supervised) <= 500 for one in result.documents)
