"""Which characters of a rendered conversation are the assistant's, under any chat template.

Rendering ever longer prefixes finds the turns only if later turns leave earlier ones alone, and many templates don't:
Mistral moves the system prompt to the last question, Qwen3 drops old reasoning. Searching for the answer's text fails
when the user said the same words, or the template trims them. So each turn in turn is replaced by a probe, and the
turn is where that rendering differs from the real one.
"""

import bisect
import re
from typing import Any

from easydel.training.data.documents import Chat

Span = tuple[int, int]
_PROBE = "\ue000probe\ue001"  # private-use characters, which no filter trims or escapes


class TemplateError(ValueError):
    """The template refuses a conversation, or its turns can't be told apart."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        self.tokenizer, self._source = tokenizer, source
        added = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        controls = sorted(filter(str.strip, added), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        # The templates of vision models read content as a list of parts, and make nothing of a string.
        self._wants_parts = not self._shows(_PROBE) and self._shows([{"type": "text", "text": _PROBE}])

    def _shows(self, content: Any) -> bool:
        try:
            messages = [{"role": "user", "content": content}]
            return _PROBE in self.tokenizer.apply_chat_template(messages, chat_template=self._source, tokenize=False)
        except Exception:
            return False

    def render(self, chat: Chat, messages: list[dict[str, Any]], **options: Any) -> Any:
        options = {**chat.options, "chat_template": self._source, "tokenize": False, **options}
        if self._wants_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateError(f"the chat template refuses this conversation: {error}") from error

    def check_calls(self, chat: Chat, text: str) -> None:
        """A template that knows no tools renders a call as an empty answer, which the model would learn."""
        for index in chat.learned:
            if chat.messages[index].get("tool_calls"):
                bare = {key: value for key, value in chat.messages[index].items() if key != "tool_calls"}
                if self._with(chat, index, bare) == text:
                    raise TemplateError(f"the chat template leaves out the tool_calls of message {index + 1}.")

    def tool_results(self, chat: Chat, text: str) -> list[Span]:
        """Where tools' results are, since some templates put them inside the assistant's turn."""
        spans = []
        for index, message in enumerate(chat.messages):
            around = self._with(chat, index, message | {"content": _PROBE}) if message["role"] == "tool" else ""
            before, found, after = around.partition(_PROBE)
            if found and text.startswith(before) and text.endswith(after) and len(before) + len(after) < len(text):
                spans.append((len(before), len(text) - len(after)))
        return spans

    def _with(self, chat: Chat, index: int, message: dict[str, Any]) -> str:
        """The conversation with one message replaced, or nothing if the template refuses that."""
        try:
            return self.render(chat, [*chat.messages[:index], message, *chat.messages[index + 1 :]])
        except TemplateError:
            return ""

    def marked_tokens(self, chat: Chat) -> list[int] | None:
        """1 for each token inside the template's own `{% generation %}` blocks, if they can serve."""
        source = self.tokenizer.get_chat_template(self._source, chat.options.get("tools"))
        if not re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source) or not self.tokenizer.is_fast:
            return None
        if len(chat.learned) != sum(message["role"] == "assistant" for message in chat.messages):
            return None  # the blocks mark every answer
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        return self.render(chat, chat.messages, **options)["assistant_masks"]

    def stop_after(self, text: str, span: Span) -> int:
        """The end of a marked span, moved past the stop token if the template's author left that outside."""
        end = span[1]
        if self.is_closed(text, span):
            return end
        stop = self._control.search(text, end)
        return stop.end() if stop and not text[end : stop.start()].strip() else end

    def is_closed(self, text: str, span: Span) -> bool:
        """Whether the turn ends in a token that can stop generation."""
        return any(not text[stop.end() : span[1]].strip() for stop in self._control.finditer(text, *span))

    def span(self, chat: Chat, text: str, index: int) -> Span:
        """What the model would write for message `index`: all after the generation prompt, through the stop token."""
        earlier, later = chat.messages[:index], chat.messages[index + 1 :]
        probe = {"role": "assistant", "content": _PROBE}
        try:
            around = self.render(chat, [*earlier, probe, *later]).split(_PROBE)
            closing = (self.render(chat, [*earlier, probe]).split(_PROBE) if later else around)[-1]
        except TemplateError:  # such as a tool's result with no call before it
            around, closing = [], ""
        if len(around) == 2:
            before, after = around
            start, kept = _shared(text, before), _shared(text[::-1], after[::-1])
            # More than the turn's own closing may not have changed, or the span would take in other turns.
            if len(after) - kept <= len(closing) and start <= len(text) - kept:
                end = len(text) - kept
                return self._start(chat, text, index, start), self._end(text, end, closing)
        return self._span_by_prefixes(chat, text, index)

    def _start(self, chat: Chat, text: str, index: int, content: int) -> int:
        """Step back over what the template puts before the content but the model must write, such as `<think>`."""
        if index == 0:
            return content
        earlier = chat.messages[:index]
        prompt = self.render(chat, earlier, add_generation_prompt=True)
        header = prompt[_shared(prompt, self.render(chat, earlier)) :]
        if not header:  # the template has no generation prompt, so only the space before the content is the model's
            return len(prompt) if text.startswith(prompt) and not text[len(prompt) : content].strip() else content
        if text.startswith(prompt) and len(prompt) <= content:
            return len(prompt)
        found = text.rfind(header, 0, content)
        is_this_turns = found >= 0 and earlier[-1]["content"].strip() not in text[found + len(header) : content]
        return found + len(header) if is_this_turns else content

    def _end(self, text: str, content: int, closing: str) -> int:
        """Step over the stop token, or over all that closes a turn if there is none."""
        stop = self._control.search(closing)
        if stop and text.startswith(closing[: stop.start()], content):
            written = self._control.match(text, content + stop.start())  # a last turn may end in another token
            if written:
                eos = self.tokenizer.eos_token or ""  # may follow a token that only closes the text
                ends_in_eos = closing.startswith(eos, stop.end()) and text.startswith(eos, written.end())
                return written.end() + len(eos) * ends_in_eos
        return content + _shared(text[content : content + len(closing)], closing)

    def _span_by_prefixes(self, chat: Chat, text: str, index: int) -> Span:
        prompt = self.render(chat, chat.messages[:index], add_generation_prompt=True)
        through = self.render(chat, chat.messages[: index + 1])
        if not (text.startswith(through) and through.startswith(prompt) and len(prompt) < len(through)):
            raise TemplateError(
                f"message {index + 1} can't be found in what the chat template makes of this conversation. "
                "Put {% generation %} and {% endgeneration %} around the assistant's turn in the template."
            )
        return len(prompt), len(through.rstrip())


def _shared(one: str, other: str) -> int:
    """The length of the common prefix."""
    return bisect.bisect(range(len(other)), False, key=lambda last: not one.startswith(other[: last + 1]))
