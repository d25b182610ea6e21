"""The bodies of OpenAI's API. A parameter that would change the answer, and that we do not have, is refused."""

import base64
import time
import uuid
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from callmodule._core.dtypes import Array
from callmodule._core.sampling import Sampling, Usage
from callmodule._server.refusals import message_of, status_of
from callmodule._server.transports import json_numbers
from callmodule.errors import ArgumentError, listed

_OF_TEXT = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop", "stop_token_ids", "stream", "stream_options")
_WITHOUT_EFFECT: Mapping[str, list[Any]] = {
    **{name: [1] for name in ("n", "best_of")},
    **{name: [0] for name in ("frequency_penalty", "presence_penalty")},
    **{name: [False] for name in ("echo", "logprobs", "store")},
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none"],
    "tools": [[]],
}
"""Clients send these defaults by themselves."""
_USUAL_COMPLETION, _MOST_TEXTS = 16, 2048
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error"}


def fields_of(body: bytes) -> dict[str, Any]:
    """A null counts as absent."""
    fields = json_numbers.loads(body)
    if not isinstance(fields, dict) or not isinstance(fields.get("model"), str):
        raise ArgumentError("the request must be a JSON object that names a model")
    return {name: value for name, value in fields.items() if value is not None}


def _check_names(fields: Mapping[str, Any], needed: str, known: Collection[str]) -> None:
    for name, value in fields.items():
        if name not in ("model", "user", needed, *known):
            allowed = _WITHOUT_EFFECT.get(name, [])
            # `logprobs: 0` asks for something, and Python takes 0 for false.
            if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in allowed):
                raise ArgumentError(f"the parameter {name!r:.60} is not supported{' with that value' * bool(allowed)}")
    if needed not in fields:
        raise ArgumentError(f"the request lacks the parameter {needed!r}")


class Asked(NamedTuple):
    prompt: object
    sampling: Sampling
    is_streamed: bool
    wants_usage: bool
    """In a stream."""


def asked_in(fields: Mapping[str, Any], is_chat: bool) -> Asked:
    _check_names(fields, "messages" if is_chat else "prompt", [*_OF_TEXT, *["max_completion_tokens"] * is_chat])
    prompt = _messages(fields["messages"]) if is_chat else _prompt(fields["prompt"])
    most = fields.get("max_completion_tokens", fields.get("max_tokens", None if is_chat else _USUAL_COMPLETION))
    if fields.get("max_tokens", most) != most:
        raise ArgumentError("max_tokens and max_completion_tokens differ")
    is_streamed, options = fields.get("stream", False), fields.get("stream_options", {})
    if not isinstance(is_streamed, bool) or not isinstance(options, dict):
        raise ArgumentError("stream must be true or false, and stream_options an object")
    if others := [name for name, value in options.items() if value and (name, value) != ("include_usage", True)]:
        raise ArgumentError(f"stream_options takes only include_usage, as true or false; not {listed(others):.80}")
    given = {name: fields[name] for name in ("temperature", "top_k", "top_p", "seed", "stop") if name in fields}
    sampling = Sampling(most, 1, stop_tokens=fields.get("stop_token_ids"))._replace(**given)
    return Asked(prompt, sampling.checked(), is_streamed, bool(options.get("include_usage")))


def _messages(messages: object) -> object:
    if not isinstance(messages, list) or not messages or not all(isinstance(each, dict) for each in messages):
        raise ArgumentError("messages must be a list of one message or more")
    return messages


def _prompt(prompt: object) -> object:
    texts = _texts(prompt)
    if len(texts) != 1:
        raise ArgumentError("several prompts in one request are not supported; send a request for each")
    return texts[0]


def _texts(given: Any) -> list[Any]:
    """Each is a string or a list of token ids. One alone needs no list around it."""
    texts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
    if not all(isinstance(text, str) or (type(text) is list and all(type(t) is int for t in text)) for text in texts):
        raise ArgumentError("a text must be a string or a list of token ids")
    return texts


class Reply:
    """The answer to one request for text: whole, or as the events of a stream."""

    def __init__(self, model: str, is_chat: bool, wants_usage: bool) -> None:
        self._is_chat, self._wants_usage = is_chat, wants_usage
        id_ = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": id_, "object": "text_completion", "created": int(time.time()), "model": model}

    def _body(self, kind: str, text: str, message: Mapping[str, Any], reason: str | None) -> dict[str, Any]:
        choice = {"index": 0, **(message if self._is_chat else {"text": text}), "logprobs": None}
        head = self._head | {"object": kind} if self._is_chat else self._head
        return {**head, "choices": [{**choice, "finish_reason": reason}]}

    def whole(self, text: str, usage: Usage) -> dict[str, Any]:
        message = {"message": {"role": "assistant", "content": text}}
        return {**self._body("chat.completion", text, message, usage.finish_reason), "usage": _counts(usage)}

    def _event(self, text: str, delta: Mapping[str, str], reason: str | None = None) -> dict[str, Any]:
        body = self._body("chat.completion.chunk", text, {"delta": delta}, reason)
        return {**body, "usage": None} if self._wants_usage else body

    def opening(self) -> list[dict[str, Any]]:
        return [self._event("", {"role": "assistant", "content": ""})] * self._is_chat

    def piece(self, text: str) -> dict[str, Any]:
        return self._event(text, {"content": text})

    def closing(self, usage: Usage) -> list[dict[str, Any]]:
        last = self._event("", {}, usage.finish_reason)
        return [last, *[{**last, "choices": [], "usage": _counts(usage)}] * self._wants_usage]


def _counts(usage: Usage) -> dict[str, int]:
    """The count of cached tokens would tell a client how another's prompt began."""
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def texts_to_embed(fields: Mapping[str, Any]) -> list[Any]:
    _check_names(fields, "input", ["encoding_format"])
    if fields.get("encoding_format", "float") not in ("float", "base64"):
        raise ArgumentError("encoding_format must be float or base64")
    if len(texts := _texts(fields["input"])) > _MOST_TEXTS:
        raise ArgumentError(f"input has {len(texts)} texts, and the limit is {_MOST_TEXTS}")
    return texts


def embeddings(fields: Mapping[str, Any], results: Mapping[str, Array]) -> dict[str, Any]:
    is_packed, count = fields.get("encoding_format") == "base64", int(results["tokens"])
    vectors = [
        base64.b64encode(row.astype("<f4")).decode() if is_packed else row.tolist() for row in results["vectors"]
    ]
    data = [{"object": "embedding", "index": at, "embedding": vector} for at, vector in enumerate(vectors)]
    usage = {"prompt_tokens": count, "total_tokens": count}
    return {"object": "list", "data": data, "model": fields["model"], "usage": usage}


def error(cause: BaseException) -> dict[str, Any]:
    status = status_of(cause)
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message_of(cause), "type": kind, "param": None, "code": None}}
