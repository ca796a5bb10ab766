import pytest

from draftline.api import regenerate
from draftline.config import RegenerateConfig
from draftline.data.chat.templated import OTHER_TEMPLATE
from draftline.data.read.faults import Unusable
from draftline.data.read.layouts import Columns, recognise
from draftline.generate.dialogue import Dialogue, Limits
from tests import tiny
from tests.data.chats import answers_in, assistant, chat_for, marked_record, tokenizer_for, user

TEMPLATES = [None, "llama3", "llama3_1_v2", "gemma3", "qwen2_5", "qwen3_6", "gptoss", "glm4_7", "smollm2"]
MESSAGES = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
PROMPT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templated_prompt_and_its_raw_completion_give_the_documents_of_their_messages(name):
    chat = chat_for(name)
    (expected,) = marked_record(chat, MESSAGES[:2])
    prompt = tokenizer_for(name).apply_chat_template(MESSAGES[:1], add_generation_prompt=True, tokenize=False)
    (answer,) = answers_in([expected])
    without_stop = chat.template.decode(chat.template.encode(answer)[:-1])
    assert marked_record(chat, {"prompt": prompt}) == [prompt]
    assert marked_record(chat, {"prompt": prompt, "completion": answer}) == [expected]
    assert marked_record(chat, {"prompt": prompt.removeprefix("<|spare|>"), "completion": without_stop}) == [expected]


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        (None, ["A1<|im_end|>", "A2<|im_end|>"]),
        ("llama3_1_v2", ["A1<|eot_id|>", "A2<|eot_id|>"]),
        ("gemma3", ["A1<end_of_turn>", "A2<end_of_turn>"]),
        ("qwen3_6", ["A1<|im_end|>", "\n</think>\n\nA2<|im_end|>"]),
        ("gptoss", ["<|channel|>final<|message|>A1", "<|channel|>final<|message|>A2<|return|>"]),
    ],
)
@pytest.mark.parametrize("column", [None, "text"])
def test_only_the_answers_of_a_whole_text_are_supervised(name, answers, column):
    text = tokenizer_for(name).apply_chat_template(MESSAGES, tokenize=False)
    (found,) = marked_record(chat_for(name), {"text": text}, prompt=column)
    assert answers_in([found]) == answers
    assert text.startswith(found.replace("[[", "").replace("]]", ""))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": PROMPT + "half an"}, "[[half an]]"),
        ({"text": PROMPT}, ""),
        ({"prompt": PROMPT, "completion": "half an", "finish_reason": "length"}, "[[half an]]"),
        ({"prompt": PROMPT + "Once", "completion": " more"}, "Once[[ more<|im_end|>]]"),
        ({"prompt": PROMPT.rstrip(), "completion": "A"}, "[[A<|im_end|>]]"),
        ({"prompt": PROMPT.removesuffix("<|im_start|>assistant\n"), "completion": "A"}, "[[A<|im_end|>]]"),
    ],
)
def test_text_that_ends_early(record, expected):
    assert marked_record(chat_for(), record) == [PROMPT + expected]


@pytest.mark.parametrize("column", ["prompt", "text"])
def test_another_models_template_is_not_taken_for_a_question(column):
    with pytest.raises(Unusable, match=OTHER_TEMPLATE):
        marked_record(chat_for("llama3"), {column: PROMPT})


def test_a_question_about_templates_is_still_a_question():
    chat = chat_for()
    for record in ([user(PROMPT)], {"prompt": "What is " + PROMPT}, {"prompt": "<b>Q</b>"}):
        assert marked_record(chat, record)[0].endswith("<|im_end|>\n<|im_start|>assistant\n")
        assert marked_record(chat, record) != [PROMPT]


def test_the_target_answers_each_turn_of_a_text_and_the_row_reads_back():
    chat = chat_for()
    record = {"text": f"{PROMPT}old<|im_end|>\n{PROMPT}old<|im_end|>\n"}
    dialogue = Dialogue(0, 0, 1, chat.interpret(recognise(record, Columns(ignores_answers=True)).content))
    limits = Limits(10, 1000)
    dialogue.advance(chat, limits)
    while dialogue.prompt:
        dialogue.add_tokens(chat.template.encode("new<|im_end|>"), chat, limits)
    expected = f"{PROMPT}[[new<|im_end|>]]\n{PROMPT}[[new<|im_end|>]]"
    assert marked_record(chat, dialogue.result().to_record()) == [expected]


def test_a_templated_prompt_is_not_sent_to_a_chat_endpoint(tmp_path, target, server):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": PROMPT}, {"prompt": "plain"}])
    result = regenerate(RegenerateConfig(target=target, data=data, server=server.url, out=tmp_path / "out.jsonl"))
    assert list(server.attempts) == ["plain"]
    assert "would template again" in next(iter(result.dropped))
