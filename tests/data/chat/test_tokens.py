import pickle
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from draftline.data.chat.tokens import Chat
from draftline.data.read.faults import Unusable
from draftline.errors import InputError
from tests import tiny
from tests.data.chats import (
    WEATHER,
    assistant,
    call,
    chat_for,
    conversation,
    runs,
    supervised_text,
    tokenizer_for,
    user,
)

REASONED = (user("Q1"), assistant("A1", reasoning_content="R1"), user("Q2"), assistant("A2", reasoning_content="R2"))
TAGGED = (user("Q1"), assistant("<think>R1</think>A1"), user("Q2"), assistant("<think>\nR2\n</think>\n\nA2"))
CALLING = (user("Q"), assistant(None, tool_calls=[call()]), {"role": "tool", "content": "RAIN"}, assistant("Wet."))
ANALYSIS = "<|channel|>analysis<|message|>R{0}<|end|><|start|>assistant<|channel|>final<|message|>A{0}<|return|>"
THINKING = {
    "qwen3": [["<think>\nR1\n</think>\n\nA1<|im_end|>"], ["<think>\nR2\n</think>\n\nA2<|im_end|>"]],
    "qwen3_6": [["R1\n</think>\n\nA1<|im_end|>"], ["R2\n</think>\n\nA2<|im_end|>"]],
    "gptoss": [[ANALYSIS.format(1)], [ANALYSIS.format(2)]],
    "glm4_7": [["R1</think>A1<|user|>"], ["R2</think>A2<|user|>"]],  # the next speaker's token ends a turn
}
PLAIN = {
    "llama3": [["A1<|eot_id|>", "A2<|eot_id|>"]],
    "llama3_1": [["A1<|eot_id|>", "A2<|eot_id|>"]],
    "llama3_1_v2": [["A1<|eot_id|>", "A2<|eot_id|>"]],  # it always adds a generation prompt
    "gemma": [["A1<end_of_turn>", "A2<end_of_turn>"]],
    "gemma3": [["A1<end_of_turn>", "A2<end_of_turn>"]],
}


def trained(chat, *messages, max_length=10_000, **more):
    return supervised_text(chat, chat.tokenise(conversation(*messages, **more), max_length).documents)


@pytest.mark.parametrize("messages", [REASONED, TAGGED], ids=["field", "tags"])
@pytest.mark.parametrize("name", THINKING)
def test_reasoning_is_supervised_in_a_document_for_each_turn(name, messages):
    assert trained(chat_for(name), *messages) == THINKING[name]


@pytest.mark.parametrize("name", PLAIN)
def test_a_template_without_reasoning_gives_one_document_and_says_what_it_left_out(name):
    result = chat_for(name).tokenise(conversation(*REASONED), 10_000)
    assert supervised_text(chat_for(name), result.documents) == PLAIN[name]
    assert result.lost_reasoning


def test_tags_stay_text_where_the_template_knows_no_reasoning():
    assert trained(chat_for("llama3"), *TAGGED[:2]) == [["<think>R1</think>A1<|eot_id|>"]]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6"])
def test_thinking_off_puts_the_empty_thought_in_the_prompt(name):
    chat = chat_for(name, enable_thinking=False)
    documents = chat.tokenise(conversation(*TAGGED), 10_000).documents
    assert supervised_text(chat, documents) == [["A1<|im_end|>"], ["A2<|im_end|>"]]
    assert chat.template.decode(documents[1].tokens).endswith("assistant\n<think>\n\n</think>\n\nA2<|im_end|>")


def test_a_template_that_preserves_thinking_needs_one_document():
    first, second = THINKING["qwen3_6"]
    assert trained(chat_for("qwen3_6", preserve_thinking=True), *REASONED) == [first + second]


def test_a_records_own_options_come_first():
    chat = chat_for("qwen3", enable_thinking=True)
    assert trained(chat, *REASONED[:2], chat_template_kwargs={"enable_thinking": False}) == [["A1<|im_end|>"]]


def test_a_misspelt_option_is_refused():
    with pytest.raises(InputError, match="no option `enable_thinkng`"):
        chat_for("qwen3", enable_thinkng=False)


def test_reasoning_is_restored_where_the_prompt_opens_it_and_the_template_drops_it():
    chat = chat_for("olmo3_think")
    assert trained(chat, *REASONED[:2]) == [["R1\n</think>\n\nA1<|im_end|>"]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "qwen3",
            [
                '<think>\n\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
                "<|im_end|>",
                "<think>\n\n</think>\n\nWet.<|im_end|>",
            ],
        ),
        (
            "qwen3_6",
            [
                "\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n"
                "</tool_call><|im_end|>",
                "\n</think>\n\nWet.<|im_end|>",
            ],
        ),
        ("llama3_1", ['{"name": "weather", "parameters": {"city": "Oslo"}}<|eot_id|>', "Wet.<|eot_id|>"]),
        (
            "gptoss",
            [
                ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>',
                "<|channel|>final<|message|>Wet.<|return|>",
            ],
        ),
    ],
)
def test_calls_are_supervised_and_their_results_are_not(name, expected):
    chat = chat_for(name)
    documents = chat.tokenise(conversation(*CALLING, tools=[WEATHER]), 10_000).documents
    assert [text for document in supervised_text(chat, documents) for text in document] == expected
    assert "RAIN" in chat.template.decode(documents[-1].tokens)


@pytest.mark.parametrize("name", [*THINKING, *PLAIN])
def test_each_answer_follows_the_tokens_that_transformers_would_serve(name):
    tokenizer = tokenizer_for(name)
    messages = [user("Q1"), assistant("A1", reasoning_content="R1", thinking="R1"), *REASONED[2:]]
    served = [
        tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False) for turn in (1, 3)
    ]
    documents = chat_for(name).tokenise(conversation(*messages), 10_000).documents
    assert [one.tokens[:start] for one in documents for start, _ in runs(one.tokens, one.supervised)] == served


@pytest.mark.parametrize(
    ("name", "messages", "reason"),
    [
        ("gemma", [{"role": "system", "content": "S"}, user("Q"), assistant("A")], "System role not supported"),
        ("llama3", CALLING, "cannot write tool calls"),
        ("gptoss", [user("Q"), assistant("", tool_calls=[call(), call("Rome")])], "cannot write parallel tool calls"),
    ],
)
def test_what_a_template_refuses_or_would_lose_is_not_trained(name, messages, reason):
    with pytest.raises(Unusable, match=reason):
        trained(chat_for(name), *messages)


def test_a_developer_message_is_not_lost_on_a_template_that_only_knows_system():
    chat = chat_for("qwen3")
    prompt = chat.prompt_tokens(conversation({"role": "developer", "content": "Be brief."}, user("Q")))
    assert chat.template.decode(prompt).startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_a_template_that_reads_only_typed_parts_gets_them():
    assert trained(chat_for("llava_next"), user("Q"), assistant("A")) == [[" A</s>"]]


@pytest.mark.parametrize(
    ("name", "last", "expected"),
    [
        ("llama3", assistant("half an"), "half an"),
        ("qwen3", assistant("<think>\nhalf a thou"), "<think>\nhalf a thou"),
        ("gptoss", assistant("", reasoning_content="half"), "<|channel|>analysis<|message|>half"),
    ],
)
def test_a_cut_answer_has_no_end_of_turn(name, last, expected):
    assert trained(chat_for(name), user("Q"), last, finish_reason="length") == [[expected]]


def test_only_the_last_answer_is_cut():
    messages = user("Q"), assistant("A"), user("Q"), assistant("B")
    assert trained(chat_for(), *messages, finish_reason="length") == [["A<|im_end|>", "B"]]


def test_an_answer_may_spell_out_a_stop_token():
    assert trained(chat_for(), user("Q"), assistant("It is <|im_end|>, then.")) == [
        ["It is <|im_end|>, then.<|im_end|>"]
    ]


@pytest.mark.parametrize("length", [5, 2000])
def test_a_long_document_is_cut_to_the_start_of_the_whole(length):
    chat, long = chat_for(), conversation(user("Q"), assistant("abcdefgh" * length), user("Q"), assistant("A"))
    whole, cut = chat.tokenise(long, 1 << 20), chat.tokenise(long, 30)
    assert (whole.is_cut, cut.is_cut) == (False, True)
    assert [one.tokens for one in cut.documents] == [whole.documents[0].tokens[:30]]


def test_an_answer_starts_a_new_token_even_if_the_joined_text_would_not():
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM2)
    chat, one = Chat(tokenizer, [tokenizer.eos_token_id]), conversation(user("Q"), assistant("\n\nA"))
    prompt = tokenizer.apply_chat_template(one.prompt(), add_generation_prompt=True, return_dict=False)
    assert tokenizer.apply_chat_template(one.messages, return_dict=False)[: len(prompt)] != prompt
    (document,) = chat.tokenise(one, 100).documents
    assert document.tokens[: document.supervised.index(True)] == prompt
    assert supervised_text(chat, [document]) == [["\n\nA<|im_end|>"]]


def test_no_space_is_added_by_a_tokenizer_that_marks_the_start_of_a_text():
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate("▁QA:")}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace()
    template = "{% for m in messages %}{{ m.content }}{{ ':' if m.role == 'user' else '</s>' }}{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    (document,) = Chat(tokenizer, [4]).tokenise(conversation(user("Q"), assistant("A")), 100).documents
    assert tokenizer.convert_ids_to_tokens(document.tokens) == ["▁", "Q", ":", "A", "</s>"]


class Shouting(PreTrainedTokenizerFast):
    def apply_chat_template(self, messages, **settings):
        return super().apply_chat_template([one | {"content": one["content"].upper()} for one in messages], **settings)


def test_a_tokenizer_with_its_own_rendering_keeps_it():
    tokenizer = Shouting(tokenizer_object=tiny.make_tokenizer().backend_tokenizer, chat_template=tiny.TEMPLATE)
    assert trained(Chat(tokenizer, [258]), user("q"), assistant("a")) == [["A<|im_end|>"]]


@pytest.mark.parametrize("name", THINKING)
def test_generated_tokens_are_read_back_into_reasoning_and_content(name):
    chat = pickle.loads(pickle.dumps(chat_for(name)))
    tokens = chat.template.encode(THINKING[name][0][0])
    answer = chat.read_answer(conversation(user("Q1")), tokens)
    assert (answer["reasoning_content"], answer["content"], answer["token_ids"]) == ("R1", "A1", tokens)


def test_exact_tokens_are_trained_until_the_text_or_the_vocabulary_changes():
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM2)
    chat, asked = Chat(tokenizer, [tokenizer.eos_token_id]), conversation(user("Q"))
    spelt_out = [*tokenizer.convert_tokens_to_ids(list("hello")), tokenizer.eos_token_id]
    answer = chat.read_answer(asked, spelt_out)
    (document,) = chat.tokenise(replace(asked, messages=[user("Q"), answer]), 100).documents
    assert document.tokens == chat.prompt_tokens(asked) + spelt_out
    assert trained(chat, user("Q"), answer | {"content": "edited"}) == [["edited<|im_end|>"]]
    assert trained(chat_for(), user("Q"), answer) == [["hello<|im_end|>"]]
