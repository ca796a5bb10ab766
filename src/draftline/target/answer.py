"""The target's own greedy answers to prompts, many at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from draftline.data.chat import Chat
from draftline.data.conversations import Conversation


def answer(
    model: Any, chat: Chat, conversations: Sequence[Conversation], max_new_tokens: int, batch_size: int
) -> Iterator[Conversation]:
    """Each conversation with a new last answer, in the order given."""
    stops = sorted(chat.stop_tokens)
    settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=stops,
        pad_token_id=stops[0],
    )
    for first in range(0, len(conversations), batch_size):
        group = conversations[first : first + batch_size]
        prompts = [chat.prompt_tokens(conversation) for conversation in group]
        width = max(map(len, prompts))
        tokens = torch.tensor([[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        mask = torch.tensor(
            [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device
        )
        rows = model.generate(tokens, attention_mask=mask, generation_config=settings)[:, width:].tolist()
        for conversation, row in zip(group, rows, strict=True):
            end = next((index for index, token in enumerate(row) if token in chat.stop_tokens), None)
            message = {"role": "assistant", "content": chat.tokenizer.decode(row[:end])}
            yield Conversation([*conversation.prompt(), message], conversation.source, conversation.tools, end is None)
