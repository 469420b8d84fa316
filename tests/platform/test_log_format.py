import json
import os
import subprocess
import sys

FIRST, SECOND, KEY = "req_" + "1" * 32, "req_" + "2" * 32, "sk-sublet-" + "ab" * 32
PROGRAM = f"""
import logging, warnings
from sublet.platform.observability import log_format
log_format.start("gateway")
warnings.warn("old")
log_format.request_id.set("{FIRST}")
logging.error("two\\nlines \\udc80 %s", "{KEY}")
logging.error("Request {SECOND}.0.1 failed")
prompt = "my diagnosis"
int(prompt)
"""


def test_each_record_is_one_line_with_its_request_and_no_secret():
    environment = os.environ | {"SUBLET_LOG_FORMAT": "json"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True)
    warning, own, named, crash = map(json.loads, done.stderr.splitlines())
    assert (warning["level"], warning["role"]) == ("warning", "gateway")
    assert "request_id" not in warning
    assert (own["message"], own["request_id"]) == ("two\nlines \udc80 [key]", FIRST)
    assert named["request_id"] == SECOND
    assert "ValueError" in crash["exception"] and b"diagnosis" not in done.stderr
    assert done.returncode == 1
