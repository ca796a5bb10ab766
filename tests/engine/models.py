"""Descriptions of real targets, for tests of sizes and forecasts."""

from dataclasses import replace

from draftline.engine.model import ServedModel

QWEN_27B = ServedModel(
    name="qwen",
    model_type="qwen3_5",
    trust_remote_code=False,
    dtype="bfloat16",
    quantisation=None,
    has_vision_tower=True,
    has_mtp_head=True,
    num_weights=26_896_000_000,
    num_active_weights=26_896_000_000,
    num_embedding_weights=2 * 248_320 * 5120,
    num_layers=64,
    num_recurrent_layers=48,
    hidden_size=5120,
    vocab_size=248_320,
    num_heads=24,
    num_kv_heads=4,
    kv_bytes_per_token=64 << 10,
    state_bytes_per_sequence=144 << 20,
    max_positions=262_144,
)
QWEN_30B_A3B = replace(
    QWEN_27B,
    model_type="qwen3_moe",
    has_vision_tower=False,
    has_mtp_head=False,
    num_weights=30_532_000_000,
    num_active_weights=3_353_000_000,
    num_embedding_weights=2 * 151_936 * 2048,
    num_layers=48,
    num_recurrent_layers=0,
    hidden_size=2048,
    vocab_size=151_936,
    num_heads=32,
    kv_bytes_per_token=96 << 10,
    state_bytes_per_sequence=0,
    max_positions=40_960,
)
SMOLLM2_135M = replace(
    QWEN_30B_A3B,
    model_type="llama",
    num_weights=134_515_008,
    num_active_weights=134_515_008,
    num_embedding_weights=49_152 * 576,
    num_layers=30,
    hidden_size=576,
    vocab_size=49_152,
    num_heads=9,
    num_kv_heads=3,
    kv_bytes_per_token=23_040,
    max_positions=8192,
)
