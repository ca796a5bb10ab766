"""Logs and vendors' formats give the documents of the same conversation as plain messages."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from draftline.data.prepare import prepare
from draftline.data.read.assembly import FAILED_REQUEST
from draftline.data.read.faults import Unusable
from draftline.data.read.layouts import Columns, recognise
from draftline.data.sample import select_records
from draftline.data.tokenise import Tokeniser
from draftline.errors import InputError
from tests import tiny
from tests.data.chats import WEATHER, answers_in, assistant, call, chat_for, marked_record, marked_store, user

CHAT = chat_for("qwen3")
NO_THOUGHT = "<think>\n\n</think>\n\n"
CALL_TEXT = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
OSLO = {"city": "Oslo"}
SKY = {"sky": "rain"}
TOOLS = [{"type": "function", "function": WEATHER}]
SYSTEM = {"role": "system", "content": "Be terse."}
HISTORY = [SYSTEM, user("Q"), assistant("", tool_calls=[call()]), {"role": "tool", "content": json.dumps(SKY)}]
REQUEST = {"model": "m", "user": "u-17", "messages": HISTORY, "tools": TOOLS}


def completion(finish_reason="stop"):
    return {"choices": [{"message": assistant("Wet.", reasoning_content="R"), "finish_reason": finish_reason}]}


def gemini(finish_reason="STOP"):
    contents = [
        {"parts": [{"text": "Q"}]},
        {"role": "model", "parts": [{"thoughtSignature": "x", "functionCall": {"name": "weather", "args": OSLO}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": SKY}}]},
    ]
    request = {"systemInstruction": {"parts": [{"text": "Be terse."}]}, "contents": contents}
    answer = {"role": "model", "parts": [{"text": "R", "thought": True}, {"text": "Wet."}]}
    return {
        "request": request | {"tools": [{"functionDeclarations": [WEATHER]}]},
        "response": {"candidates": [{"content": answer, "finishReason": finish_reason}]},
    }


def bedrock(stop_reason="end_turn"):
    spec = {"name": "weather", "description": WEATHER["description"], "inputSchema": {"json": WEATHER["parameters"]}}
    messages = [
        user([{"text": "Q"}, {"cachePoint": {"type": "default"}}]),
        assistant([{"toolUse": {"toolUseId": "1", "name": "weather", "input": OSLO}}]),
        user([{"toolResult": {"toolUseId": "1", "content": [{"json": SKY}]}}]),
    ]
    request = {"system": [{"text": "Be terse."}], "messages": messages, "toolConfig": {"tools": [{"toolSpec": spec}]}}
    answer = assistant([{"reasoningContent": {"reasoningText": {"text": "R"}}}, {"text": "Wet."}])
    reply = {"output": {"message": answer}, "stopReason": stop_reason}
    return {"input": {"inputBodyJson": request}, "output": {"outputBodyJson": reply}}


def responses(status="completed"):
    items = [
        user([{"type": "input_text", "text": "Q"}]),
        {"type": "function_call", "call_id": "1", "name": "weather", "arguments": json.dumps(OSLO)},
        {"type": "function_call_output", "call_id": "1", "output": json.dumps(SKY)},
    ]
    output = [
        {"type": "reasoning", "summary": [{"text": "Not R"}], "content": [{"type": "reasoning_text", "text": "R"}]},
        {"type": "message", **assistant([{"type": "output_text", "text": "Wet."}])},
    ]
    tools = [{"type": "function", **WEATHER}]
    request = {"model": "m", "user": "u-17", "instructions": "Be terse.", "input": items, "tools": tools}
    return {"request": request, "response": {"status": status, "output": output}}


def anthropic(stop_reason="end_turn"):
    content = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "Wet."}]
    return {"params": REQUEST, "result": {"message": assistant(content, stop_reason=stop_reason)}}


AZURE = {
    "tool_definitions": [WEATHER],
    "query": HISTORY[:2],
    "response": [
        assistant("null", tool_calls=[call()]),
        {"role": "tool", "content": [{"type": "tool_result", "tool_result": SKY}]},
        assistant("Wet.", reasoning_content=[{"type": "text", "text": "R"}]),
    ],
}
LOGS = {
    "pair": {"request": REQUEST, "response": completion()},
    "as strings": {"requestBody": json.dumps(REQUEST), "responseBody": json.dumps(completion())},
    "http": {"request": {"body": REQUEST}, "response": {"status_code": 200, "body": completion()}},
    "litellm": {"user": "u", "messages": HISTORY, "model_parameters": {"tools": TOOLS}, "response": completion()},
    "stored": REQUEST | completion(),
    "answer twice": REQUEST | {"messages": [*HISTORY, assistant("Wet.")]} | completion(),
    "tracing": {"input": REQUEST, "output": completion()},
    "metadata": REQUEST | {"messages": [*HISTORY, assistant("Wet.")], "metadata": {"reasoning_content": "R"}},
    "chosen": REQUEST | {"chosen": assistant("Wet.", reasoning="R"), "rejected": assistant("Dry.")},
    "each in JSON": REQUEST | {"messages": list(map(json.dumps, HISTORY)), "response": completion()},
    "gemini": gemini(),
    "bedrock": bedrock(),
    "responses": responses(),
    "responses, flat": responses()["request"] | responses()["response"],
    "anthropic": anthropic(),
    "azure": AZURE,
}
PLAIN = marked_record(CHAT, {"messages": [*HISTORY, assistant("Wet.", reasoning_content="R")], "tools": TOOLS})


def stored(tmp_path, *files, **columns):
    prepared = prepare(files, Tokeniser(CHAT, Columns(**columns), 10_000), tmp_path / "store")
    return prepared, marked_store(CHAT, prepared)


def write(path, records):
    tiny.write_jsonl(path, records)
    return path


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_the_documents_of_its_plain_messages(name):
    assert answers_in(PLAIN) == [NO_THOUGHT + CALL_TEXT, "<think>\nR\n</think>\n\nWet.<|im_end|>"]
    assert marked_record(CHAT, LOGS[name]) == PLAIN


@pytest.mark.parametrize(
    "record",
    [
        {"request": REQUEST, "response": completion("content_filter")},
        LOGS["metadata"] | {"metadata": {"reasoning_content": "R", "finish_reason": "length"}},
        REQUEST | {"messages": [*HISTORY, assistant("Wet.", reasoning="R", finish_reason="length")]},
        gemini("MAX_TOKENS"),
        bedrock("max_tokens"),
        responses("incomplete"),
        anthropic("max_tokens"),
    ],
)
def test_a_cut_answer_is_known_in_every_vendors_words(record):
    assert answers_in(marked_record(CHAT, record))[-1] == "<think>\nR\n</think>\n\nWet."


@pytest.mark.parametrize(
    ("wrapped", "prompt", "answer"),
    [
        ({"a": {"b": REQUEST}, "c": [completion()]}, "a.b", "c.0"),
        ({"a": {"b": REQUEST}, "c": completion()}, "a.b.messages", "c.choices[-1].message"),
        ({"A": json.dumps(REQUEST), "c.d": completion()}, "a.Messages", "c.d"),
        (LOGS["pair"], "request.messages", None),
    ],
)
def test_a_dotted_path_leads_to_messages_or_to_a_whole_request_or_reply(wrapped, prompt, answer):
    assert marked_record(CHAT, wrapped, prompt=prompt, answer=answer) == PLAIN


def test_a_log_in_a_table_is_read(tmp_path):
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("time", "request", "response"), (1, *LOGS["as strings"].values())])
    assert stored(tmp_path, tmp_path / "log.csv")[1] == PLAIN


@pytest.mark.parametrize("answer", ['{"error": "none found"}', '{"choices": [{"text": "tea"}]}', '{"output": [1]}'])
def test_an_answer_that_is_json_is_no_envelope(answer):
    record = {"prompt": '{"input": 1}', "response": answer, "status": "failed", "choices": [{"text": "A"}]}
    assert answers_in(marked_record(CHAT, record)) == [f"{NO_THOUGHT}{answer}<|im_end|>"]


def test_failed_requests_are_counted_however_many_and_are_still_prompts(tmp_path):
    failed = [
        {"request": REQUEST, "response": {"error": {"message": "Slow down"}}},
        {"request": REQUEST, "status_code": 502, "response": "Bad gateway"},
        {"messages": [user("Q")], "status": "failure", "response": {}},
        gemini() | {"response": {"promptFeedback": {"blockReason": "OTHER"}}},
        responses("failed"),
    ]
    path = write(tmp_path / "log.jsonl", [*failed, LOGS["pair"]])
    prepared, texts = stored(tmp_path, path)
    assert (prepared.ledger.dropped, texts) == ({FAILED_REQUEST: 5}, PLAIN)
    assert "line 1 (Slow down)" in prepared.ledger.describe_dropped()
    assert stored(tmp_path, path, ignores_answers=True)[0].ledger.kept == 6


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (REQUEST | {"tools": [{"type": "web_search"}]}, "tool definition cannot be placed"),
        (REQUEST | {"tools": [{"googleSearch": {}}]}, "tool definition cannot be placed"),
        ({"input": "Q", "output": [{"type": "web_search_call", "status": "completed"}]}, "call cannot be placed"),
        ({"messages": [user("Q", tool_calls=[call()]), assistant("A")]}, "call cannot be placed"),
        ({"input": "Q", "output": "A", "previous_response_id": "r1"}, "history is not in the log"),
        ({"messages": [user("Q"), assistant("Once")]} | completion(), "beginning of its answer"),
        ({"messages": [user("Q"), assistant([{"text": "A", "train": False}, "B"])]}, "only a part"),
        ({"messages": [user("Q"), assistant("AB", train_detail=[{"train": 0}, {"train": 1}])]}, "only a part"),
        ({"messages": [user("Q"), assistant("A")], "loss_mask": [0, 0, 1]}, "mask does not fit"),
    ],
)
def test_what_cannot_be_placed_drops_the_record(record, reason):
    with pytest.raises(Unusable, match=reason):
        marked_record(CHAT, record)


@pytest.mark.parametrize(
    ("wrong", "beside"),
    [
        (assistant("no"), {"loss_mask": [0, 0, 0, 1]}),
        (assistant("no"), {"loss_mask": "[false, true]"}),
        (assistant("no", loss_mask=0), {}),
        (assistant("no", weight=1, trainable=False), {}),
        (assistant("no", masked=True), {}),
        (assistant([{"type": "text", "text": "no", "train": False}]), {}),
    ],
)
def test_a_masked_answer_is_context(wrong, beside):
    (text,) = marked_record(chat_for(), {"messages": [user("Q"), wrong, user("Q"), assistant("yes")], **beside})
    assert answers_in([text]) == ["yes<|im_end|>"]
    assert "\nno<|im_end|>" in text


@pytest.mark.parametrize(
    "turns",
    [
        [assistant("Wait.", reasoning="R"), {"role": "tool_call", "content": json.dumps(call()["function"])}],
        [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "R"}]},
            assistant("Wait."),
            {"type": "function_call", **call()["function"]},
        ],
        [
            assistant("Wait."),
            {"from": "function_call", "value": f"<think>\nR\n</think>\n\n{CALL_TEXT.removesuffix('<|im_end|>')}"},
        ],
    ],
)
def test_reasoning_text_and_call_are_one_turn(turns):
    found = marked_record(CHAT, {"messages": [user("Q"), *turns]})
    assert answers_in(found) == [f"<think>\nR\n</think>\n\nWait.\n{CALL_TEXT}"]


def test_chosen_keeps_the_prompts_system_message_and_earlier_turns():
    prompt = [SYSTEM, user("P"), assistant("one"), user("Q")]
    record = {"prompt": prompt, "chosen": [user("Q"), assistant("two")]}
    assert marked_record(CHAT, record) == marked_record(CHAT, {"messages": [*prompt, assistant("two")]})


def test_token_ids_come_before_their_readable_copy_unless_another_tokenizer_made_them():
    prompt = CHAT.template.encode("Which?")
    answer = CHAT.template.encode("exact")
    copy = {"messages": [user("Which?"), assistant("copy")], "loss_mask": [0] * len(prompt) + [1] * len(answer)}
    assert marked_record(CHAT, copy | {"input_ids": prompt + answer}) == ["Which?[[exact]]"]
    assert answers_in(marked_record(chat_for(), copy | {"input_ids": answer + prompt[::-1]})) == ["copy<|im_end|>"]
    to_answer = recognise(copy | {"input_ids": prompt + answer}, Columns(ignores_answers=True)).content
    assert to_answer.prompt() == [user("Which?")]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"city": None, "coast": None}, '{"city": null}'),
        ('{"city": "Oslo", "coast": null}', '{"city": "Oslo", "coast": null}'),  # the model's own text
    ],
)
def test_arrows_nulls_are_removed_from_tools_and_calls(arguments, expected):
    padded = WEATHER | {"parameters": {"properties": {"city": {"type": "string"}, "coast": None}}}
    calling = assistant("", tool_calls=[{"name": "weather", "arguments": arguments}])
    (text,) = marked_record(CHAT, {"messages": [user("Q"), calling], "tools": [padded]})
    assert '"properties": {"city": {"type": "string"}}}' in text
    assert f'"arguments": {expected}}}' in text


def test_json_within_parquet_is_decoded(tmp_path):
    def as_json(*values):
        return pyarrow.array(map(json.dumps, values), pyarrow.json_())

    turns = pyarrow.StructArray.from_arrays([["user", "assistant"], as_json("Q", [{"text": "A"}])], ["role", "content"])
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], turns)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert stored(tmp_path, tmp_path / "a.parquet")[1] == marked_record(CHAT, [user("Q"), assistant("A")])


def asked(name, question=None):
    return {"custom_id": name, "body": {"messages": [user(question or f"{name}?")]}}


def answered(name):
    reply = {"choices": [{"message": assistant(f"{name}!")}]}
    return {"custom_id": name, "response": {"status_code": 200, "body": reply}, "error": None}


def expired(name):
    return {"custom_id": name, "response": None, "error": {"message": "expired"}}


@pytest.mark.parametrize("order", ["requests first", "results first", "one file"])
def test_a_batch_is_joined_by_its_ids(tmp_path, order):
    requests = [asked(name) for name in "abcde"]
    results = [expired("a"), answered("d"), expired("c"), answered("z"), answered("a"), answered("b"), expired("b")]
    parts = {"requests first": [requests, results], "results first": [results, requests]}.get(order)
    files = [write(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate(parts or [results + requests])]
    prepared, texts = stored(tmp_path, *files)
    expected = [[user(f"{name}?"), assistant(f"{name}!")] for name in "abd"] + [[user("e?")]]
    assert texts == [marked_record(CHAT, messages)[0] for messages in expected]
    assert prepared.ledger.dropped == {FAILED_REQUEST: 1, "a batch's result without its request": 1}


def test_results_alone_and_ids_that_clash_are_refused(tmp_path):
    results = write(tmp_path / "out.jsonl", [answered("a")])
    with pytest.raises(InputError, match="Add the batch's input file"):
        stored(tmp_path, results)
    requests = write(tmp_path / "in.jsonl", [asked("a"), asked("a", "Another?")])
    with pytest.raises(InputError, match=r'in.jsonl line 2 has the custom_id "a"'):
        stored(tmp_path, results, requests)
    assert stored(tmp_path, requests)[0].ledger.kept == 2


def test_a_sample_of_a_batch_has_each_request_with_its_result(tmp_path):
    files = [write(tmp_path / "in.jsonl", map(asked, "abcd")), write(tmp_path / "out.jsonl", map(answered, "dcba"))]
    with select_records(files, Columns(), 2, seed=0, folder=tmp_path) as sample:
        assert len(answers_in(stored(tmp_path, *sample.files)[1])) == 2
