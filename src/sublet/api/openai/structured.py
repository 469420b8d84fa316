"""vLLM's `structured_outputs`, and the `guided_` parameters that it had before."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from sublet import limits
from sublet.api.common.bodies import parse_json
from sublet.api.openai.fields import Fields
from sublet.errors import InvalidInput
from sublet.text.chat import Constraint, Json

Choice = Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_CHOICE_OPTIONS)]


class StructuredOutputs(msgspec.Struct, Fields):
    # We have one back end, whose JSON is always on one line.
    harmless: ClassVar = {"disable_fallback", "disable_any_whitespace"}
    neutral: ClassVar = {"disable_additional_properties": [False]}

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: Choice | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def constraints(self, prefix: str) -> list[Constraint]:
        """`prefix` makes a field's name the parameter's."""
        schema = _schema(self.json, f"{prefix}json") if isinstance(self.json, str) else self.json
        any_object = {"type": "object"} if self.json_object else None
        all = (
            Constraint(schema, "schema", f"{prefix}json"),
            Constraint(self.regex, "regex", f"{prefix}regex"),
            Constraint(self.choice, "choice", f"{prefix}choice"),
            Constraint(self.grammar, "grammar", f"{prefix}grammar"),
            Constraint(any_object, "schema", f"{prefix}json_object"),
        )
        return [constraint for constraint in all if constraint.value is not None]


def only_one(constraints: list[Constraint]) -> Constraint | None:
    """Clients that serve several versions of vLLM send one constraint under several names."""
    if not constraints:
        return None
    first = constraints[0]
    for other in constraints:
        if (other.kind, other.value) != (first.kind, first.value):
            message = f"{first.param} and {other.param} each give the answer a form. Leave one out."
            raise InvalidInput(message, param=other.param)
    if len(msgspec.json.encode(first.value)) > limits.MAX_SCHEMA_BYTES:
        raise first.failed(f"it is over {limits.MAX_SCHEMA_BYTES:,} bytes")
    return first


def _schema(text: str, param: str) -> Json:
    unread = Constraint(None, "schema", param)
    if len(text) > limits.MAX_SCHEMA_BYTES:
        raise unread.failed(f"it is over {limits.MAX_SCHEMA_BYTES:,} bytes")
    try:
        return parse_json(text.encode(), Json)
    except InvalidInput as error:
        raise unread.failed(f"it is no JSON object ({error.message.rstrip('.')})") from None
