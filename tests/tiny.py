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

WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
GEMMA4 = {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
MAMBA = {
    "hybrid_override_pattern": "M*E-",
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 32,
}
LLAMA4 = {
    "num_local_experts": 4,
    "intermediate_size_mlp": 128,
    "interleave_moe_layer_step": 2,
    "attention_chunk_size": 16,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]}}

# Families that only some tests run, in the same form.
MORE_FAMILIES = {
    "gemma3_wrapped": (
        "Gemma3ForConditionalGeneration",
        "Gemma3Config",
        {"text_config": SHAPE | WINDOW, "vision_config": TOWER, "mm_tokens_per_image": 4},
    ),
    "gemma4": ("Gemma4ForCausalLM", "Gemma4TextConfig", SHAPE | WINDOW | GEMMA4 | {"num_kv_shared_layers": 2}),
    "gemma4_wrapped": (
        "Gemma4ForConditionalGeneration",
        "Gemma4Config",
        {
            "text_config": SHAPE | WINDOW | GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
            "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        },
    ),
    "nemotron_h": ("NemotronHForCausalLM", "NemotronHConfig", SHAPE | ROUTED | MAMBA),
    "llama4": ("Llama4ForCausalLM", "Llama4TextConfig", SHAPE | LLAMA4),
    "llama4_wrapped": (
        "Llama4ForConditionalGeneration",
        "Llama4Config",
        {
            "text_config": SHAPE | LLAMA4,
            "vision_config": TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        },
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        "Mistral3Config",
        {"text_config": SHAPE, "vision_config": TOWER, "tie_word_embeddings": False},
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        "Qwen3VLConfig",
        {"text_config": SHAPE | MROPE, "vision_config": VISION | {"deepstack_visual_indexes": [0]}},
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        "GptOssConfig",
        SHAPE | WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        "DeepseekV3Config",
        SHAPE | ROUTED | LATENT | {"first_k_dense_replace": 1},
    ),
    "glm4_moe": ("Glm4MoeForCausalLM", "Glm4MoeConfig", SHAPE | ROUTED),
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
    model_class, config_class, settings = (FAMILIES | MORE_FAMILIES)[family]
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
