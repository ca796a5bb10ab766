"""A check of the answers that a real engine wrote."""

import torch

from tests.generate.test_local import load, rows_of


def assert_greedy(target, path, max_new_tokens):
    """Each answer is whole, and each of its tokens is the target's choice in fp32, or nearly tied with it."""
    source, model = load(target)
    for row in rows_of(path):
        question, reply = row["messages"]
        prompt = source.tokenizer.apply_chat_template([question], add_generation_prompt=True, return_dict=False)
        answer = reply["token_ids"]
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        shortfall = logits.max(-1).values - logits[range(len(answer)), answer]
        assert shortfall.max() < 0.15  # rounding to bf16 may turn a near tie
        assert len(answer) == max_new_tokens or answer[-1] in source.stop_tokens
