# draftline with vLLM, which writes the target's answers and measures the served speed-up.
#
#   docker build --file examples/Dockerfile --tag draftline .
#   docker run --gpus all --ipc host --stop-timeout 240 \
#       --volume "$PWD:/work" --volume "$HOME/.cache/huggingface:/root/.cache/huggingface" \
#       draftline train --target Qwen/Qwen3-8B --data prompts.jsonl --out runs/qwen3-8b
#
# This image has not been built or run.
#
# The ranks need the host's shared memory (--ipc host). `docker stop` sends SIGTERM, on which the run ends its step and
# saves; Docker's own ten seconds are too few for that.

ARG VLLM_VERSION=0.26.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

# draftline only starts vLLM's executable, so it can have its own environment and leave vLLM's pins alone.
COPY pyproject.toml README.md LICENSE /opt/draftline/source/
COPY src /opt/draftline/source/src
RUN uv venv --python python3 /opt/draftline/venv \
    && uv pip install --no-cache --python /opt/draftline/venv/bin/python "/opt/draftline/source[fla]"

WORKDIR /work
ENTRYPOINT ["/opt/draftline/venv/bin/draftline"]
CMD ["--help"]
