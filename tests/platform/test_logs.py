import logging

from sublet.platform import faults
from sublet.platform.observability.logs import RedactingFilter


def test_a_traceback_names_the_place_and_quotes_no_text_or_key(caplog):
    prompt, key = "my diagnosis", "sk-sublet-" + "ab" * 32
    caplog.handler.addFilter(discreet := RedactingFilter())
    try:
        try:
            int(prompt)
        except ValueError as error:
            raise RuntimeError(f"no luck for {key}") from error
    except RuntimeError as error:
        faults.explain(error, "req_1")
    logging.error("Sent %s", key)
    caplog.handler.removeFilter(discreet)
    assert all(word in caplog.text for word in ("req_1", "int(prompt)", "ValueError", "no luck"))
    assert prompt not in caplog.text and key not in caplog.text
