"""Tiny random models of the real transformers classes, with a real tokenizer and chat template, and data for them."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 272  # 256 bytes, 4 special tokens and some padding
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
    "bos_token_id": None,
    "pad_token_id": 256,
    "eos_token_id": 258,
}
DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}

# Family to model class, config class and settings.
FAMILIES = {
    "llama": ("LlamaForCausalLM", "LlamaConfig", SHAPE | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", "Qwen3Config", SHAPE),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "Qwen3MoeConfig", SHAPE | EXPERTS),
    "qwen3_5": ("Qwen3_5ForCausalLM", "Qwen3_5TextConfig", SHAPE | DELTA),
    "qwen3_5_wrapped": (
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5Config",
        {"text_config": SHAPE | DELTA, "vision_config": VISION},
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeTextConfig",
        SHAPE | DELTA | EXPERTS | {"shared_expert_intermediate_size": 32},
    ),
    "gemma2": ("Gemma2ForCausalLM", "Gemma2Config", SHAPE | {"sliding_window": 8}),
    "gemma3": ("Gemma3ForCausalLM", "Gemma3TextConfig", SHAPE | {"sliding_window": 8}),
}


def make_tokenizer(template=TEMPLATE):
    """One token for each byte, then <|endoftext|> 256, <|im_start|> 257, <|im_end|> 258 and <|spare|> 259."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|spare|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=template
    )


def save_target(folder, family="llama", seed=0, shard_size="1GB", **changes):
    model_class, config_class, settings = FAMILIES[family]
    torch.manual_seed(seed)
    model = getattr(transformers, model_class)(
        getattr(transformers, config_class)(**json.loads(json.dumps(settings | changes)))
    )
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith("proj.bias"):  # left as they start, these would hide being ignored
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def conversations(count, seed=0):
    draw = random.Random(seed)
    words = ["red", "green", "blue", "cat", "dog", "runs", "sleeps", "fast"]
    for _ in range(count):
        question, answer = (" ".join(draw.choices(words, k=draw.randint(1, most))) for most in (3, 6))
        yield {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
