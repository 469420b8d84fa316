"""What `sublet serve --demo` adds. Whatever an earlier run has added is left as it is."""

import contextlib
import json
import shlex
import sys
from pathlib import Path

from sublet.errors import SubletError
from sublet_client import builds, credentials
from sublet_client.cli import backbones, tenants
from sublet_client.cli.progress import progress
from sublet_client.credentials import Credentials
from sublet_client.rest import RestClient

BACKBONE, SOURCE = "smol", "HuggingFaceTB/SmolLM2-135M-Instruct"
TENANT, CREDIT_USD = "demo", "10"
QUESTION = {
    "model": BACKBONE,
    "messages": [{"role": "user", "content": "Why is the sky blue?"}],
    "max_tokens": 48,
    "stream": True,
}
EXAMPLE_ADAPTER = Path("examples/support")  # in a checkout
NEXT_STEPS = """
You are logged in as the tenant "{tenant}". In another terminal, deploy a PEFT adapter of that
backbone, ask it something, and see the bill:

  {sublet} deploy {adapter} --name support
  {sublet} chat support "Do you ship to Norway?"
  {sublet} usage

Any OpenAI client can call it, or the backbone:

  curl -N {url}/t/{tenant}/v1/chat/completions \
-H 'Authorization: Bearer {key}' -H 'Content-Type: application/json' -d {question}

Or open {url}/console, and paste the key {key}
"""


def set_up() -> None:
    operator = RestClient(credentials.for_operator())
    if not _has(operator, backbones.PATH, BACKBONE):
        print(f"Adding {SOURCE} as the backbone {BACKBONE} (270 MB, once).", flush=True)
        try:
            with progress(BACKBONE) as show:
                builds.build(operator, backbones.PATH, SOURCE, {"name": BACKBONE}, show)
        except SubletError:
            # A build that an interrupted run left behind may have taken the name first.
            if not _has(operator, backbones.PATH, BACKBONE):
                raise
    login = Credentials(operator.url, _tenant_key(operator))
    credentials.save_login(login)
    program = Path(sys.executable).with_name("sublet")
    steps = NEXT_STEPS.format(
        **login._asdict(),
        tenant=TENANT,
        adapter=EXAMPLE_ADAPTER if EXAMPLE_ADAPTER.is_dir() else "./my-adapter",
        question=shlex.quote(json.dumps(QUESTION)),
        sublet=shlex.quote(str(program)) if program.exists() else "sublet",
    )
    print(steps, flush=True)


def _has(operator: RestClient, collection: str, name: str) -> bool:
    return any(item["name"] == name for item in operator.items(collection))


def _tenant_key(operator: RestClient) -> str:
    """The server keeps only hashes, so the last run's key can come only from the login."""
    if not _has(operator, tenants.PATH, TENANT):
        made = operator.call("POST", tenants.PATH, json={"name": TENANT, "credit": CREDIT_USD})
        return str(made["api_key"])
    if stored := credentials.read_login():
        with contextlib.suppress(SubletError):
            RestClient(Credentials(operator.url, stored.key)).get(f"/t/{TENANT}/v1/usage")
            return stored.key
    return str(operator.call("POST", f"{tenants.PATH}/{TENANT}/keys")["api_key"])
