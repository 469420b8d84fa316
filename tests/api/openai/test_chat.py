"""A chat's chunks, as the official SDK assembles them."""

from types import SimpleNamespace

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from sublet.api.openai.chat import ChatBody, ChatReply, Message
from sublet.platform.calls.call import Output
from sublet.protocol.events import Finish, Start
from sublet.text.layout import PLAIN


def test_choices_that_begin_out_of_order_are_assembled():
    body = ChatBody(model="m", messages=[Message("user", "Hello")], n=3, stream=True)
    call = SimpleNamespace(request=body.to_request("req"), layout=PLAIN, tier="default")
    call.start, call.model = Start(False, 0, 0, 0), SimpleNamespace(version=None)
    call.affordable_tokens, call.settled = None, False
    reply, state = ChatReply(call, body), ChatCompletionStreamState()
    for index, text in [(2, "two"), (0, "zero"), (1, "one")]:
        output = Output(token=1, text=text, finish=Finish("stop"))
        for line in reply.events([(index, output)], is_last=False).split(b"\n\n")[:-1]:
            state.handle_chunk(
                ChatCompletionChunk.model_validate_json(line.removeprefix(b"data: "))
            )
    messages = [(c.index, c.message.content) for c in state.get_final_completion().choices]
    assert messages == [(0, "zero"), (1, "one"), (2, "two")]
