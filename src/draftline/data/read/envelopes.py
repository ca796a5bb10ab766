"""Take a logged request and its reply out of whatever a gateway, a batch job or an API wrapped them in.

No vendor has a reader of its own. The tables below say where a request may lie, where a reply may, and where each API's
reply keeps the answer. Any combination is read, so a new log format is a new entry in one of them.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from draftline.data.read.messages import FINISH_KEYS, is_message
from draftline.data.read.parts import REASONING_KEYS
from draftline.data.read.values import Fields, as_container, follow, plain_name, split_path


class ReplyShape(NamedTuple):
    """Where one API's reply keeps things, as dotted paths."""

    answer: str
    finish_reason: str
    sign: str  # what only such a reply has


# Where a record may keep the request. The first that fits is taken.
REQUEST_PATHS = (
    *("request.body", "request", "request_body", "body", "payload", "kwargs", "proxy_server_request"),
    *("params", "model_input", "input.input_body_json"),  # batches of Anthropic and Bedrock, Bedrock's own log
    *("input", "inputs"),  # tracing tools, and OpenAI's preference data
)
# Where it may keep the reply, unless that is the record itself.
REPLY_PATHS = (
    *("response.body", "response", "response_body", "response_obj", "completion"),
    *("result.message", "result", "model_output", "output.output_body_json", "output", "outputs"),
)
REPLY_SHAPES = (
    ReplyShape("choices.0.message", "choices.0.finish_reason", sign="choices.0.message"),  # chat completions
    ReplyShape("choices.0.text", "choices.0.finish_reason", sign="choices.0.finish_reason"),  # completions
    ReplyShape("candidates.0.content", "candidates.0.finish_reason", sign="candidates.0.content.parts"),  # Gemini
    ReplyShape("output.message", "stop_reason", sign="output.message.content"),  # Bedrock Converse
    ReplyShape("output", "status", sign="output.0.type"),  # Responses
    ReplyShape("content", "stop_reason", sign="stop_reason"),  # Anthropic
    ReplyShape("message", "done_reason", sign="message.role"),  # Ollama
)
# Objects beside the messages, and those of their fields that bear on the tokens.
SIDE_FIELDS = {
    "metadata": (*FINISH_KEYS, *REASONING_KEYS),
    "meta": (*FINISH_KEYS, *REASONING_KEYS),
    "model_parameters": ("tools", "functions", "chat_template_kwargs"),
    "optional_params": ("tools", "functions", "chat_template_kwargs"),
    "extra_body": ("chat_template_kwargs",),
    "config": ("tools", "system_instruction"),
    "tool_config": ("tools",),
}

_CHAT_KEYS = ("messages", "contents")
_REQUEST_KEYS = (*_CHAT_KEYS, "input", "prompt")
_ERROR_KEYS = ("error", "error_str", "error_code", "exception")
_STATUS_KEYS = ("status_code", "status", "type")
_FAILED_STATUSES = ("failure", "failed", "error", "errored", "expired", "canceled", "cancelled")
_REPLY_SIGNS = (
    "choices",
    "candidates",
    "prompt_feedback",
    "incomplete_details",
)  # a reply has one, even without an answer
_REPLY_KEYS = frozenset(split_path(shape.answer)[0] for shape in REPLY_SHAPES)
_OUTER_KEYS = frozenset(split_path(path)[0] for path in (*REQUEST_PATHS, *REPLY_PATHS))
_ENVELOPE_KEYS = frozenset([*_OUTER_KEYS, *_REPLY_KEYS, *SIDE_FIELDS, *_ERROR_KEYS, *_STATUS_KEYS])


@dataclass(slots=True)
class Opened:
    """A record with its envelopes removed, so that all that a layout reads is among `fields`."""

    fields: Fields
    origins: dict[str, str] = field(default_factory=dict)  # for a field that was moved, its dotted path
    prompt_key: str | None = None  # the field that holds the prompt, if the user's column is a whole request
    reply_key: str | None = None  # the field that holds the answer, if that came from an API's reply
    failure: str | None = None  # what the log says of a request that got no answer


def open_envelopes(fields: Fields, prompt_key: str | None, answer_key: str | None, *, has_prompt: bool) -> Opened:
    """Open a record's envelopes, in place. The keys are of columns that the user has named, which come first.

    `has_prompt` says that the record has a prompt outside any envelope.
    """
    opened = Opened(fields)
    if prompt_key is None and answer_key is None and _ENVELOPE_KEYS.isdisjoint(fields):
        return opened
    is_wrapped = _open_request(opened, prompt_key, has_prompt)
    is_log = is_wrapped or any(key in fields for key in _CHAT_KEYS)
    replies = _find_replies(fields, answer_key, is_wrapped)
    if answer_key is None:
        replies[""] = fields
    if not any(_open_reply(opened, path, reply) for path, reply in replies.items()):
        opened.failure = _find_failure(fields, replies, is_log)
    for name in SIDE_FIELDS:
        if name in fields:
            _lift_side_fields(opened, name)
    return opened


def find_request(fields: Fields) -> tuple[str, Fields] | None:
    """The path and the fields of the request that a record wraps, if it wraps one."""
    for path in REQUEST_PATHS:
        if split_path(path)[0] in fields and (request := _as_request(follow(fields, path))):
            return path, request
    return None


def _loosely_plain(container: dict[str, Any]) -> Fields:
    """As `plain_keys`, for an object that may be no envelope, and so must not make its record unreadable."""
    return {plain_name(key): value for key, value in container.items() if value is not None}


def _as_request(value: Any) -> Fields | None:
    container = as_container(value)
    if not isinstance(container, dict):
        return None
    request = _loosely_plain(container)
    if any(key in request for key in _CHAT_KEYS):
        return request
    may_be_a_prompt = isinstance(value, str) and "model" not in request  # that happens to be JSON
    if not may_be_a_prompt and any(key in request for key in _REQUEST_KEYS):
        return request
    return None


def _open_request(opened: Opened, prompt_key: str | None, has_prompt: bool) -> bool:
    """Move the request's fields to the top of the record, and say whether there was one to move."""
    fields = opened.fields
    found = find_request(fields)
    if prompt_key is not None and (request := _as_request(fields.get(prompt_key))):
        found = (prompt_key, request)
        opened.prompt_key = next(key for key in _REQUEST_KEYS if key in request)
    elif found is not None and has_prompt:
        # Some gateways log the messages by themselves, and the tools only in their copy of the whole request.
        is_copy = any(key in fields and key in found[1] for key in _CHAT_KEYS)
        if not is_copy and not (prompt_key or "").startswith(f"{found[0]}."):
            return False
    if found is None:
        return False

    path, request = found
    fields.pop(path, None)
    fields.pop(split_path(path)[0], None)
    for key, value in request.items():
        if not fields.get(key):
            fields[key] = value
            opened.origins[key] = f"{path}.{key}"
    return True


def _find_replies(fields: Fields, answer_key: str | None, is_wrapped: bool) -> dict[str, Fields]:
    """The objects that may be the reply, by their paths."""
    values = {path: follow(fields, path) for path in REPLY_PATHS if split_path(path)[0] in fields}
    if answer_key is not None:
        values = {answer_key: fields.get(answer_key)}
    replies = {}
    for path, value in values.items():
        container = as_container(value)
        if not isinstance(container, dict):
            continue
        may_be_an_answer = isinstance(value, str) and not is_wrapped  # that happens to be JSON
        reply = _loosely_plain(container)
        if not may_be_an_answer or _is_surely_a_reply(reply):
            replies[path] = reply
    return replies


def _is_surely_a_reply(reply: Fields) -> bool:
    shape = _find_shape(reply)
    if shape is None:
        return follow(reply, "error.message") is not None and follow(reply, "error.type") is not None
    return follow(reply, shape.finish_reason) is not None or "usage" in reply or "object" in reply


def _open_reply(opened: Opened, path: str, reply: Fields) -> bool:
    """Put the answer of the reply at `path` into a field of its own, and say whether it has one."""
    shape = _find_shape(reply)
    if shape is None:
        return False
    fields = opened.fields
    answer = follow(reply, shape.answer)
    if isinstance(answer, dict):
        answer = answer | {"role": "assistant"}
    finish_reason = follow(reply, shape.finish_reason)
    unused = _list_unused(reply, shape)

    holder = split_path(shape.answer)[0]
    prefix = ""
    if path:
        prefix = f"{path}."
        fields.pop(path, None)
        fields.pop(split_path(path)[0], None)
        unused += [key for key in reply if key not in (holder, shape.finish_reason)]
    else:
        del fields[holder]
        fields.pop(shape.finish_reason, None)
    fields.update({prefix + name: True for name in unused})
    opened.reply_key = prefix + holder
    fields[opened.reply_key] = answer
    if finish_reason:
        fields["finish_reason"] = finish_reason
    return True


def _find_shape(reply: Fields) -> ReplyShape | None:
    if _REPLY_KEYS.isdisjoint(reply) or reply.get("status") == "failed":
        return None
    for shape in REPLY_SHAPES:
        holder = reply.get(split_path(shape.answer)[0])
        is_text = isinstance(holder, str) and shape.answer.startswith("output")  # an answer in a column of that name
        if holder is None or is_text:
            continue
        if follow(reply, shape.sign) is not None and follow(reply, shape.answer) is not None:
            return shape
    return None


def _list_unused(reply: Fields, shape: ReplyShape) -> list[str]:
    """What a reply with several choices holds beside its first one's answer."""
    holder, *steps = split_path(shape.answer)
    if steps[:1] != ["0"]:
        return []
    first, *others = as_container(reply[holder])
    read_keys = (steps[1], "finish_reason", "index")
    unused = [f"{holder}.0.{key}" for key in _loosely_plain(as_container(first)) if key not in read_keys]
    if others:
        unused.append(f"{holder}.1")
    return unused


def _find_failure(fields: Fields, replies: dict[str, Fields], is_log: bool) -> str | None:
    """What a record without an API's answer says went wrong, if anything did."""
    for path, reply in replies.items():
        if not path:
            continue
        if failure := describe_failure(reply):
            return failure
        if any(key in reply for key in _REPLY_SIGNS) and not is_message(reply):
            return "the reply has no answer"
    # A column `error` or `status` beside a plain prompt, or beside an answer in text, may be the data's subject.
    has_text_answer = any(isinstance(fields.get(key), str) and fields[key].strip() for key in REPLY_PATHS)
    if is_log and (not has_text_answer or _has_error_code(fields)):
        return describe_failure(fields)
    return None


def describe_failure(fields: Fields) -> str | None:
    """The error or the failed status that an object reports, if it reports one."""
    for key in _ERROR_KEYS:
        if fields.get(key):
            return str(follow(fields[key], "message") or fields[key])
    for key in _STATUS_KEYS:
        status = str(fields.get(key)).lower()
        if status in _FAILED_STATUSES or _is_error_code(status):
            return f"{key} {status}"
    return None


def _has_error_code(fields: Fields) -> bool:
    return any(_is_error_code(str(fields.get(key))) for key in _STATUS_KEYS)


def _is_error_code(status: str) -> bool:
    return len(status) == 3 and status.isdigit() and status.startswith(("4", "5"))


def _lift_side_fields(opened: Opened, name: str) -> None:
    """Move to the top of the record those fields of the object `name` that bear on the tokens."""
    fields = opened.fields
    side = as_container(fields[name])
    if not isinstance(side, dict):
        return
    rest = {}
    for key, value in side.items():
        plain_key = plain_name(key)
        if plain_key in SIDE_FIELDS[name] and value is not None and plain_key not in fields:
            fields[plain_key] = value
            opened.origins[plain_key] = f"{opened.origins.get(name, name)}.{plain_key}"
        else:
            rest[key] = value
    fields[name] = rest
