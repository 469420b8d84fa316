"""Chat templates. They are tenants' programs, so they run in a confined process."""

from typing import Any

from sublet.errors import InvalidInput
from sublet.sandbox.confined import Confined, Failed
from sublet.text.chat import Message


class Renderer:
    def __init__(self) -> None:
        self._process = Confined("sublet.text.template_process")

    def render(self, source: str, messages: list[Message], variables: dict[str, Any]) -> str:
        """The prompt that asks for the assistant's next message."""
        asked = {"messages": messages, "add_generation_prompt": True}
        absent = {"tools": None, "documents": None}
        try:
            return str(self._process.ask(source, absent | variables | asked))
        except Failed as cause:
            message = f"The model's chat template failed: {cause}."
            raise InvalidInput(message, param="messages", code="chat_template_failed") from None
