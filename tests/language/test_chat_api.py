"""OpenAI's own client against the server."""

import json

import pytest
from fastapi.testclient import TestClient

import reinforge as rf
from reinforge.http.messages import Limits
from reinforge.language.messages import user
from reinforge.tools.deploy.server import create_app
from tests.language_toys import talking

pytestmark = [pytest.mark.xdist_group("language"), pytest.mark.slow]


def client_of(model, **settings):
    import openai

    with rf.Trainer(talking(model, language_model=settings)) as trainer:
        policy = trainer.policies["default"]
    http = TestClient(create_app(policy, Limits(10**6, 10, 60), "secret", version="run/8"))
    return policy, openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="secret", http_client=http, max_retries=0)


def test_it_answers_as_the_actor_does_and_honours_the_request(llama):
    policy, client = client_of(llama, max_new_tokens=6)
    messages = [{"role": "system", "content": "c"}, user("b?")]

    def ask(**options):
        return client.chat.completions.create(model="any", messages=messages, **options)

    wanted = policy.actor().act(messages)
    answer = ask()
    assert (answer.choices[0].message.content, answer.model) == (wanted, "run/8")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, len(wanted.tokens))
    assert "".join(chunk.choices[0].delta.content for chunk in ask(stream=True)) == wanted
    assert [model.id for model in client.models.list()] == ["run/8"]

    def sampled(**options):
        return [choice.message.content for choice in ask(temperature=1, n=16, seed=1, **options).choices]

    assert sampled() == sampled() and len(set(sampled())) > 8
    assert set(sampled(top_p=0.01)) == {wanted}
    assert any("a" in text for text in sampled()) and not any("a" in text for text in sampled(stop="a"))
    short = ask(temperature=1, n=16, seed=1, max_tokens=1)
    assert short.usage.completion_tokens == 16 and "length" in {choice.finish_reason for choice in short.choices}


def test_a_client_gets_calls_and_sends_their_results(speller, script):
    _, client = client_of(speller, max_new_tokens=100)
    script('<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>', "Two")
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
    (choice,) = client.chat.completions.create(model="", messages=[user("2?")], tools=tools).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, json.loads(call.function.arguments)) == (
        "tool_calls",
        "add",
        {"a": 2},
    )
    messages = [user("2?"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "2"}]
    assert client.chat.completions.create(model="", messages=messages, tools=tools).choices[0].message.content == "Two"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"messages": [{"role": "robot", "content": "a"}]}, "`messages` has the unknown role 'robot'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content is not text"),
        ({"messages": [{"role": "assistant", "tool_calls": 3}]}, "tool call"),
        ({"messages": [user("?" * 300)]}, "leaves no room"),
        ({"tools": [{"type": "function"}]}, "a tool without a name"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
    ],
)
def test_a_request_that_it_cannot_honour_is_refused(llama, options, message):
    import openai

    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        client_of(llama)[1].chat.completions.create(**{"model": "", "messages": [user("a")]} | options)
    assert message in refusal.value.response.text
