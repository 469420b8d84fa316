"""Sublet's parameters against those of the installed SDK."""

from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as Response

from sublet.api.openai.chat import ChatBody
from sublet.api.openai.completions import CompletionBody
from sublet.api.openai.responses import ResponseBody


def refused(theirs, ours):
    neutral = [name for name, values in ours.neutral.items() if values]
    known = {*ours.__struct_fields__, *ours.harmless, *neutral}
    return theirs.__annotations__.keys() - known - {"tools", "functions"}  # which may be []


def test_only_parameters_that_always_change_the_answer_are_always_refused():
    assert refused(Chat, ChatBody) == {"audio", "moderation", "web_search_options"}
    assert not refused(Completion, CompletionBody)
    assert refused(Response, ResponseBody) == {
        *("access_programs", "background_options", "context_management", "conversation"),
        *("image", "moderation", "prompt", "storage_routing"),
    }
