"""What is supervised is what an engine would have generated, under the prompt that it would have served."""

import importlib.util
import random
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from draftline.data.chat import lookahead
from draftline.data.chat.template import Template
from draftline.data.chat.tokens import Chat
from draftline.data.read.faults import Unusable
from tests import tiny
from tests.data.chats import (
    STOPS,
    WEATHER,
    answers_in,
    assistant,
    chat_for,
    chat_with,
    conversation,
    marked_record,
    runs,
    tokenizer_for,
    user,
)

TOOLS = [{"type": "function", "function": WEATHER}]
SHIPPED = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
OTHER_STOPS = ["<turn|>", "<|tool_response>", "</s>", "<|END_OF_TURN_TOKEN|>", "<|eot|>", "</assistant>"]
OTHER_STOPS += ["<｜end▁of▁sentence｜>", "<|content_model_end_sampling|>", "<end_of_utterance>"]  # noqa: RUF001
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def calling(number, **more):
    function = {"name": "weather", "arguments": {"city": f"City{number}"}}
    turn = assistant("", tool_calls=[{"id": f"call{number:05}", "type": "function", "function": function}], **more)
    return [turn, {"role": "tool", "content": f"Result{number}", "tool_call_id": f"call{number:05}"}]


def draw_messages(draw, num_questions, max_calls):
    """Every piece of text is distinct, so that it can be looked for."""

    def reasoning():
        if draw.random() < 0.3:
            return {}
        return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), f"Thought{len(messages)}")

    messages = []
    for _ in range(num_questions):
        messages.append(user(f"Question{len(messages)}"))
        for _ in range(draw.randint(max_calls // 2, max_calls)):
            messages += calling(len(messages), **reasoning())
        messages.append(assistant(f"Answer{len(messages)}", **reasoning()))
    return messages


def check_turn(chat, tokenizer, messages, turn, tools, prompt, span):
    def render(stop, **settings):
        return tokenizer.apply_chat_template(messages[:stop], tools=tools, tokenize=False, **settings)

    served = render(turn, add_generation_prompt=True)
    assert prompt == tokenizer.encode(served, add_special_tokens=False)
    text = chat.template.decode(span)
    assert not any(word in text for word in ("Question", "Result"))
    assert text.count("Answer") + text.count("City") == 1
    assert f"Answer{turn}" in text or f"City{turn}" in text
    assert text.count("Thought") == text.count(f"Thought{turn}") <= 1
    assert not chat.stop_tokens.intersection(span[:-1])

    is_open = served.rstrip().endswith("<think>")
    assert text.count("</think>") == text.count("<think>") + is_open
    whole = render(turn + 1)
    if whole.startswith(served):  # then the template says exactly what follows, but for a stop that opens the next turn
        assert whole.removeprefix(served).startswith(chat.template.decode(span[:-1]))
    if is_open or (f"Thought{turn}" in whole.removeprefix(served) and whole.startswith(served)):
        assert (f"Thought{turn}" in text) == ("thinking" in messages[turn])


def test_every_shipped_template_has_each_turn_supervised_as_it_is_served():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(STOPS + OTHER_STOPS, special_tokens=True)
    tokenizer.bos_token = "<|spare|>"
    stops = tokenizer.convert_tokens_to_ids(STOPS + OTHER_STOPS)
    families = {
        path.stem.split("_v")[0]: path for path in sorted(SHIPPED.glob("*.jinja")) if "training" not in path.stem
    }
    num_checked = {0: 0, 2: 0}
    for name, path in families.items():
        tokenizer.chat_template = path.read_text()
        chat = Chat(tokenizer, stops)
        for max_calls, tools in ((0, None), (2, TOOLS)):
            messages = draw_messages(random.Random(name), 2, max_calls)
            given = conversation(*messages, tools=tools)
            traits = chat._format_for(given).traits
            try:
                documents = chat.tokenise(given, 1 << 16).documents
            except Unusable as fault:
                assert tools and ("cannot write tool" in fault.reason or "rejected" in fault.reason), name
                continue
            served = [traits.adapt(message) for message in given.messages]
            spans = [(one.tokens, *run) for one in documents for run in runs(one.tokens, one.supervised)]
            for turn, (tokens, start, end) in zip(given.answers(), spans, strict=True):
                check_turn(chat, tokenizer, served, turn, tools, tokens[:start], tokens[start:end])
            num_checked[max_calls] += 1
    assert num_checked[0] == len(families) > 30
    assert num_checked[2] > 20


def test_a_harmony_chain_keeps_its_reasoning_and_its_channels():
    messages = [user("Q"), *calling(1, thinking="R1"), assistant("A", thinking="R2")]
    (text,) = marked_record(chat_for("gptoss"), {"messages": messages, "tools": TOOLS})
    analysis = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
    assert answers_in([text]) == [
        analysis.format("R1") + ' to=functions.weather<|channel|>commentary json<|message|>{"city": "City1"}<|call|>',
        analysis.format("R2") + "<|channel|>final<|message|>A<|return|>",
    ]
    messages[-1] = assistant("A")
    assert answers_in(marked_record(chat_for("gptoss"), messages))[1] == "<|channel|>final<|message|>A<|return|>"


@pytest.mark.parametrize(("opening", "closing"), [("<reasoning>", "</reasoning>"), ("[THINK]", "[/THINK]")])
def test_reasoning_under_another_tag(opening, closing):
    chat = chat_with(TURNS + "{% if add_generation_prompt %}" + opening + "{% endif %}")
    for answer in (assistant("A", thinking="R"), assistant(f"{opening}R{closing}A"), assistant(f"R{closing}A")):
        assert marked_record(chat, [user("Q"), answer])[0].endswith(f"{opening}[[R\n{closing}\n\nA<|im_end|>]]")


@pytest.mark.parametrize(
    ("role", "expected"),
    [("user", ["R\n</think>\n\n<call>weather", "A"]), ("tool", ["<call>weather", "\n</think>\n\nA"])],
)
def test_reasoning_is_closed_only_where_the_prompt_opened_it(role, expected):
    chat = chat_with(TURNS + "{% if add_generation_prompt and messages[-1].role == '" + role + "' %}<think>{% endif %}")
    given = conversation(user("Q"), *calling(1, thinking="R"), assistant("A"))
    assert answers_in(marked_record(chat, given.to_record())) == [text + "<|im_end|>" for text in expected]
    assert chat.tokenise(given, 1000).lost_reasoning == (role == "tool")
    answer = chat.read_answer(conversation(*given.messages[:3]), chat.template.encode("half a tho"))
    assert answer["content"] == ("half a tho" if role == "user" else "")


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("qwen3", assistant("<think>\nhalf a"), "<think>\nhalf a"),
        ("qwen3_6", assistant(None, reasoning="half a"), "half a"),
        ("llama3", assistant("<think>half a"), "<think>half a"),
        ("llama3", assistant("A<|eot_id|>\n"), "A<|eot_id|>"),
    ],
)
def test_no_token_is_invented(name, answer, expected):
    assert answers_in(marked_record(chat_for(name), [user("Q"), answer])) == [expected]


@pytest.mark.parametrize("name", ["qwen3_6", "gptoss"])
def test_a_system_and_a_developer_message_become_one(name):
    instructions = [{"role": "system", "content": "S"}, {"role": "developer", "content": "D"}]
    assert "S\n\nD" in marked_record(chat_for(name), [*instructions, user("Q"), assistant("A")])[0]


def test_tools_that_the_target_would_never_see_drop_the_record():
    record = {"messages": [user("Q"), assistant("A")], "tools": TOOLS}
    with pytest.raises(Unusable, match="cannot write tool definitions"):
        marked_record(chat_for(), record)
    assert answers_in(marked_record(chat_for(), record | {"system": "You may call weather."})) == ["A<|im_end|>"]
    assert answers_in(marked_record(chat_for(), record | {"draftline": {"record": 0}})) == ["A<|im_end|>"]


def the_slow_way(chat, given, max_length):
    """Every prompt rendered and tokenised whole: the tokens of each document, and its mask."""
    transcript = chat._transcribe(given)
    documents = []
    for turn in given.answers():
        text = transcript.prompt_text(turn)
        prompt = chat.template.encode(text)
        if len(prompt) >= max_length:
            if given.messages[turn - 1]["role"] == "user":
                break
            continue
        answer = transcript.answer_tokens(turn, text, transcript.answer_text(turn, text), max_length)
        answer = answer[: max_length - len(prompt)]
        mask = []
        if documents and prompt[: len(documents[-1][0])] == documents[-1][0]:
            mask = documents.pop()[1]
        documents.append((prompt + answer, mask + [False] * (len(prompt) - len(mask)) + [True] * len(answer)))
    return documents


def smollm2_with(template):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM2, chat_template=template)
    return Chat(tokenizer, [tokenizer.eos_token_id])


@pytest.mark.parametrize(
    "make_chat",
    [
        lambda: chat_for("qwen3"),
        lambda: chat_for("gptoss"),
        lambda: chat_for("glm4_7"),
        lambda: smollm2_with(tokenizer_for("qwen3_6").chat_template),
        lambda: chat_with(TURNS.replace("{{ m.content }}", "{{ m.content }}{{ loop.index }}")),
    ],
    ids=["qwen3", "gptoss", "glm4_7", "qwen3_6 with merges", "numbered turns"],
)
def test_a_long_conversation_gives_what_the_slow_way_does(make_chat, monkeypatch):
    monkeypatch.setattr(lookahead, "_MIN_TURN", 3)
    chat = make_chat()
    given = conversation(*draw_messages(random.Random(3), 3, 6))
    longest = max(len(tokens) for tokens, _ in the_slow_way(chat, given, 1 << 20))
    for max_length in (1 << 20, longest * 3 // 4, longest // 3):
        found = [(one.tokens, one.supervised) for one in chat.tokenise(given, max_length).documents]
        assert found == the_slow_way(chat, given, max_length)


def test_the_work_follows_the_tokens_and_stops_at_the_length_limit(monkeypatch):
    chat = chat_with(TURNS)
    given = conversation(user("Q"), *(message for number in range(400) for message in calling(number)))
    chat.tokenise(conversation(user("Q"), assistant("A")), 100)  # the template's probes are no part of the count
    characters = []
    render = Template.render
    encode = Template.encode

    def counted(text):
        characters.append(len(text))
        return text

    monkeypatch.setattr(Template, "render", lambda *arguments, **options: counted(render(*arguments, **options)))
    monkeypatch.setattr(Template, "encode", lambda self, text: encode(self, counted(text)))
    for max_length, num_turns in ((1 << 20, 400), (1000, 24)):
        characters.clear()
        (document,) = chat.tokenise(given, max_length).documents
        assert len(list(runs(document.tokens, document.supervised))) == num_turns
        assert sum(characters) < 50 * len(document.tokens)
