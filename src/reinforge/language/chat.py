"""Turns observations into the tokens that continue a conversation. Tokens that are already in it never change."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from reinforge.core.errors import InputError, SettingsError
from reinforge.language.calls import BEFORE_RESULTS, Schemas, Tooling, tooling
from reinforge.language.channels import Channels, channels_of
from reinforge.language.chat_template import ANSWER, QUESTION, ChatTemplate, any_of
from reinforge.language.messages import Message, Prompt, Reply, as_messages, assistant, plain_text, user
from reinforge.policy.networks.language_model import SETTING

_BEFORE_ANSWERS = user("Hello"), assistant(ANSWER)


class ChatFormat:
    """Uses the tokenizer's chat template if it has one. Otherwise each text simply follows the one before."""

    def __init__(
        self,
        tokenizer: Any,
        system_prompt: str | None,
        end_tokens: Sequence[int],
        arguments: Mapping[str, Any] | None = None,
        tools: Schemas = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._system_prompt = system_prompt
        self._arguments = arguments
        self.tools = tools
        template = ChatTemplate(tokenizer, SETTING, arguments)
        self._template = template
        self._channels: Channels | None = None
        self.end_tokens = {token for token in (*end_tokens, tokenizer.eos_token_id) if token is not None}
        """The tokens with which the model ends its turn."""
        if tokenizer.chat_template:
            self._channels = channels_of(template, str(tokenizer.chat_template))
            self.end_tokens |= self._closing_tokens()
            self._templated = self._templated_pattern()
        self._turn_end = any_of(filter(None, tokenizer.convert_ids_to_tokens(sorted(self.end_tokens))))
        unwritten = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token} - {None}
        self._not_text = re.compile(any_of(unwritten | (template.markers & template.special)))
        if tools:
            # A template that cannot offer them is refused before any episode.
            self._template_for([]).render([user(QUESTION)], asks=True)

    def with_tools(self, tools: Schemas) -> "ChatFormat":
        """Returns the same format with other tools on offer."""
        if list(tools) == list(self.tools):
            return self
        return ChatFormat(self._tokenizer, self._system_prompt, sorted(self.end_tokens), self._arguments, tools)

    @cached_property
    def tooling(self) -> Tooling:
        if not self._tokenizer.chat_template:
            raise SettingsError("tools: need a model with a chat template, and this one has none")
        source = self._tokenizer.get_chat_template(tools=[])
        return tooling(self._template, source, self.tools, self._turn_end, self._channels is not None)

    def _template_for(self, messages: Sequence[Message]) -> ChatTemplate:
        if self.tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            return self.tooling.template
        return self._template

    def _closing_tokens(self) -> set[int]:
        """Returns the tokens that follow an answer, but not one that also leads from the reasoning to the answer."""
        template = self._template
        exchange = [user(QUESTION), assistant(ANSWER)]
        found = set()
        for text in (template.render(exchange, asks=False), template.render([*exchange, user(QUESTION)], asks=True)):
            for token in template.encode(text.partition(ANSWER)[2].lstrip())[:1]:
                name = self._tokenizer.convert_ids_to_tokens(token)
                is_within_turn = self._channels is not None and name in self._channels.between
                if name in template.special | template.markers and not is_within_turn:
                    found.add(token)
        return found

    def _templated_pattern(self) -> re.Pattern[str]:
        """Matches a text that opens a conversation as the template does, and later ends a user's turn."""
        frame = self._template.render(self._with_system([user(QUESTION)]), asks=True)
        before, _, after = frame.partition(QUESTION)
        markers = re.compile(any_of(self._template.markers))
        closing = set(markers.findall(after)[:1] or after.split()[-1:])
        opening = {*markers.findall(before), *markers.split(before)[0].split()[:1]} - closing
        return re.compile(rf"\s*({any_of(opening)}).*({any_of(closing)})", re.DOTALL)

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if not self._system_prompt or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self._system_prompt}, *messages]

    def prompt(self, conversation: Sequence[int], observation: Prompt) -> list[int]:
        """Returns the tokens that add the observation to the conversation, and then ask for the model's answer."""
        messages = as_messages(observation)
        if not len(conversation):
            return self._first_prompt(messages)
        if not self._tokenizer.chat_template:
            return self._template.continuing(plain_text(messages))
        template = self._template_for(messages)
        if messages[0]["role"] == "tool":
            tokens = template.tokens(messages, asks=True, earlier=BEFORE_RESULTS, start=self._turn_end)
        else:
            tokens = template.tokens(messages, asks=True, earlier=_BEFORE_ANSWERS)
        has_ended_turn = conversation[-1] in self.end_tokens and tokens[:1] == [conversation[-1]]
        return tokens[1:] if has_ended_turn else tokens

    def _first_prompt(self, messages: list[Message]) -> list[int]:
        if not self._tokenizer.chat_template:
            text = plain_text(self._with_system(messages))
            tokens = self._template.encode(text, add_special_tokens=True, split_special_tokens=True)
            # The first prediction needs a token to follow.
            return tokens or [self._start_token()]
        if self._templated.match(messages[0]["content"]):
            raise InputError(
                f"the prompt {messages[0]['content']!r:.80} already holds the model's chat template, which would be "
                "applied twice. Give its plain text, or a list of messages with `role` and `content`."
            )
        return self._template_for(messages).tokens(self._with_system(messages), asks=True)

    def _start_token(self) -> int:
        start = self._tokenizer.bos_token_id
        if start is None:
            start = min(self.end_tokens, default=0)
        return int(start)

    def answer(self, message: Message) -> list[int]:
        """Returns the tokens that the model would write for an assistant's message, with the end of its turn."""
        content = message["content"]
        template = self._template_for([message])
        if not self._tokenizer.chat_template:
            return self._up_to_end(template.continuing(content))
        asking = template.tokens([user(QUESTION)], asks=True)
        whole = template.tokens([user(QUESTION), message], asks=False)
        written = self._up_to_end(whole[len(asking) :])
        if whole[: len(asking)] == asking and content.strip() in self._tokenizer.decode(written):
            return written
        # A template may leave out the reasoning of a finished turn, or open that otherwise than a new one.
        plain = template.tokens([user(QUESTION), assistant(ANSWER)], asks=False)
        rest = template.tokens([user(QUESTION), message | {"content": ""}], asks=False)
        start = len(commonprefix([plain, rest]))  # noqa: RUF071 - these are tokens, not paths.
        return template.as_text(content) + self._up_to_end(rest[start:])

    def _up_to_end(self, tokens: list[int]) -> list[int]:
        """Returns the tokens up to the first end token, and adds one if they have none."""
        end = next((at for at, token in enumerate(tokens) if token in self.end_tokens), len(tokens))
        return tokens[:end] + (tokens[end : end + 1] or sorted(self.end_tokens)[:1])

    def reply(self, text: str, tokens: list[int]) -> Reply:
        """Returns the action for a turn, with its calls of tools if any are on offer."""
        if not self.tools:
            return Reply.of(text, tokens=tokens)
        message = self.tooling.calls.read(text, self.tools)
        return Reply.of(text, [message or assistant(text)], tokens, is_malformed=message is None)

    def decode(self, tokens: Iterable[int]) -> str:
        # Some tokenizers drop the space at the start of a text, so the tokens are decoded behind another one.
        lead = self._template.encode("a")
        return str(self._tokenizer.decode([*lead, *map(int, tokens)])).removeprefix(self._tokenizer.decode(lead))

    def text(self, completion: Iterable[int]) -> str:
        """Returns what the env gets of the model's tokens. It starts with a space if the first token does.

        It lacks the template's markers and a reasoning channel. Other special tokens, such as `<answer>`, stay.
        """
        turn = self.decode(token for token in completion if token not in self.end_tokens)
        if self._channels:
            turn = self._channels.answer_in(turn)
        return self._not_text.sub("", turn)
