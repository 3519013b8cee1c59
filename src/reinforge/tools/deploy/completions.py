"""The routes at which a language model answers as OpenAI's chat API does."""

import json
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import FastAPI, HTTPException, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from reinforge.core.errors import InputError, SettingsError
from reinforge.core.settings import listed
from reinforge.language.envs.tools import checked_schemas
from reinforge.language.generation import Completion
from reinforge.language.policy import LanguagePolicy
from reinforge.language.writer import Writer
from reinforge.tools.deploy.service import Version

_MOST_CHOICES = 16
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class ChatRequest(BaseModel):
    """A field that would change the answer is refused unless it is honoured. Null stands for the run's own setting."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str | None = Field(None, description="Any name, as the server has one model.")
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[tuple[_Stop, ...], BeforeValidator(lambda given: listed(given or ()))] = Field((), max_length=16)
    n: int | None = Field(None, ge=1, le=_MOST_CHOICES)
    seed: int | None = Field(None, ge=0, lt=2**63)
    tools: list[dict[str, Any]] | None = Field(None, max_length=128)
    tool_choice: Literal["auto", "none"] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    user: str | None = None
    metadata: dict[str, str] | None = None
    store: Literal[False] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    frequency_penalty: Literal[0] | None = None
    presence_penalty: Literal[0] | None = None
    logprobs: Literal[False] | None = None
    parallel_tool_calls: Literal[True] | None = None


def _writer_for(request: ChatRequest, writer: Writer) -> Writer:
    given = {
        "max_new_tokens": request.max_completion_tokens or request.max_tokens,
        # A lower temperature is as good as greedy, and would overflow the logits.
        "temperature": request.temperature and max(request.temperature, 1e-4),
        "top_p": request.top_p,
        "stop": writer.sampling.stop + request.stop,
    }
    writer = writer.with_sampling(**{name: value for name, value in given.items() if value})
    if request.tool_choice == "none":
        return replace(writer, chat=writer.chat.with_tools(()))
    if request.tools is not None:
        try:
            return replace(writer, chat=writer.chat.with_tools(checked_schemas(request.tools)))
        except ValueError as error:
            raise InputError(f"the request {error}") from None
    return writer


def _choice(index: int, completion: Completion, writer: Writer, request: ChatRequest) -> dict[str, Any]:
    reply = writer.reply(completion)
    content = reply.messages[-1]["content"]
    # This API leaves out the stop strings of a request. The run's own are a part of the answer that it has learned.
    content = min((content.removesuffix(stop) for stop in request.stop), key=len, default=content)
    message: dict[str, Any] = {"role": "assistant", "content": content}
    reason = "stop" if writer.has_ended(completion.tokens.tolist()) else "length"
    if reply.tool_calls:
        reason = "tool_calls"
        message["content"] = content or None
        message["tool_calls"] = [
            {
                "index": place,
                "id": f"call_{secrets.token_hex(8)}",
                "type": "function",
                "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])},
            }
            for place, call in enumerate(reply.tool_calls)
        ]
    return {"index": index, "message": message, "finish_reason": reason}


def _completed(request: ChatRequest, version: Version, explore: bool) -> dict[str, Any]:
    policy = version.policy
    assert isinstance(policy, LanguagePolicy)
    writer = _writer_for(request, policy.writer)
    context = writer.with_sampling(max_new_tokens=1).context([], request.messages)
    writer = writer.with_sampling(max_new_tokens=min(writer.sampling.max_new_tokens, writer.max_context - len(context)))
    samples = explore or request.top_p is not None or request.seed is not None or (request.n or 1) > 1
    if request.temperature is not None:
        samples = request.temperature > 0
    completions = writer.complete([context] * (request.n or 1), policy.new_noise(request.seed) if samples else None)
    written = sum(len(completion.tokens) for completion in completions)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": version.name,
        "choices": [_choice(index, own, writer, request) for index, own in enumerate(completions)],
        "usage": {"prompt_tokens": len(context), "completion_tokens": written, "total_tokens": len(context) + written},
    }


def _as_events(answer: dict[str, Any]) -> Response:
    """The whole answer is one chunk of the stream."""
    for choice in answer["choices"]:
        choice["delta"] = choice.pop("message")
    chunk = json.dumps(answer | {"object": "chat.completion.chunk"})
    return Response(f"data: {chunk}\n\ndata: [DONE]\n\n", media_type="text/event-stream")


def add_chat_routes(app: FastAPI, newest: Callable[[], Version], explore: bool) -> None:
    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """Names the one model that is served."""
        return {"object": "list", "data": [{"id": newest().name, "object": "model", "created": 0, "owned_by": "you"}]}

    @app.post("/v1/chat/completions")
    async def complete_chat(request: ChatRequest) -> Response:
        """Answers a whole conversation. The client runs the tools that the model calls."""
        try:
            answer = _completed(request, newest(), explore)
        except (InputError, SettingsError) as error:
            raise HTTPException(422, str(error).replace("the observation", "`messages`")) from None
        if request.stream:
            return _as_events(answer)
        return Response(json.dumps(answer), media_type="application/json")
