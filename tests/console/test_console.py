"""The console in Chromium, against a real server. The REST API says what each click really did."""

import json
import os
import re
import shutil
import time
from decimal import Decimal

import httpx
import pytest
from playwright.sync_api import expect

from sublet.billing import invoices
from sublet.billing.money import format_usd
from sublet.platform.tenants import tenants
from sublet.store.database import Database
from sublet_client.folders import SETTINGS_FILES, wanted_paths
from testbed import classifiers, finetunes, folders, models
from tests.billing import books
from tests.support.console import (
    MARKUP,
    assert_no_markup,
    choose_folder,
    confirm,
    figure,
    follow,
    press,
    read_secret,
    row,
    say,
    sign_in,
)

RECORD_STAGES = """() => {
    window.stages = new Set();
    const bars = document.getElementsByTagName("progress");
    const observer = new MutationObserver(() => bars[0] && stages.add(bars[0].ariaLabel));
    observer.observe(document, { subtree: true, childList: true, attributes: true });
}"""


def test_a_function_is_deployed_rolled_back_and_deleted(page, server, adapter, tmp_path):
    tenant = server.tenant()
    folder = shutil.copytree(adapter, tmp_path / "support")
    (folder / "optimizer.pt").write_bytes(b"not for serving")
    sign_in(page, tenant.key)
    follow(page, "Deploy your first")
    choose_folder(page, folder)
    expect(page.get_by_label("Name")).to_have_value("support")
    expect(page.locator(".drop")).not_to_contain_text("optimizer")
    page.get_by_text("More options").click()
    page.get_by_label("Keep-alive").fill("900")
    page.get_by_label("SLO: first token").fill("5000")
    press(page, "Deploy")
    follow(page, "Open the function")
    expect(page.locator("h1")).to_have_text("supportcold")

    tenant.openai.completions.create(model="support", prompt="Hello", max_tokens=1)
    expect(page.locator("h1")).to_have_text("supportwarm")
    follow(page, "Deploy a new version")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5}')
    choose_folder(page, folder)
    press(page, "Deploy")
    confirm(page, "Replace")
    follow(page, "Open the function")
    expect(figure(page, "Live version")).to_have_text("2")
    for version in tenant.function("support")["versions"]:
        assert (version["keep_alive_s"], version["slo"]) == (900, {"ttft_ms": 5000})
    press(page, "Roll back")
    page.keyboard.press("Escape")
    assert tenant.function("support")["version"] == 2
    press(page, "Roll back")
    confirm(page, "Roll back")
    expect(figure(page, "Live version")).to_have_text("1")
    press(row(page, "Make live"), "Delete")
    confirm(page, "Delete")
    assert [version["version"] for version in tenant.function("support")["versions"]] == [1]

    follow(page, "Functions")
    follow(row(page, "LoRA adapter"), "support")
    page.refusals.add(404)  # a refresh may come between the deletion and the next page
    press(page.locator(".heading"), "Delete")
    confirm(page, "Delete")
    expect(page.get_by_text("No functions yet")).to_be_visible()


def test_both_deploy_forms_keep_the_live_options_until_they_are_edited(
    page, server, adapter, tmp_path
):
    tenant = server.tenant()
    folder = shutil.copytree(adapter, tmp_path / "pii")
    folders.edit_json(folder / "adapter_config.json", base_model_name_or_path=f"{MARKUP}-7b")
    slo = {"ttft_ms": 300, "strict": True}
    tenant.deploy(folder, "pii", backbone="tiny", isolated=True, keep_alive_s=600, slo=slo)
    first = tenant.function("pii")["options"]

    sign_in(page, tenant.key, "deploy")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5}')
    choose_folder(page, folder)
    expect(page.get_by_text("This follows pii@1")).to_be_visible()
    expect(page.get_by_label("Keep-alive")).to_have_value("600")
    page.get_by_label("Name").fill("another")
    expect(page.get_by_label("Isolated")).not_to_be_checked()
    page.get_by_label("Name").fill("pii")
    press(page, "Deploy")
    confirm(page, "Replace")
    follow(page, "Open the function")
    expect(figure(page, "Live version")).to_have_text("2")
    expect(page.locator(".notice")).to_contain_text("but runs on the backbone 'tiny'")
    expect(row(page, "pii@1")).to_contain_text("but runs on the backbone 'tiny'")
    assert_no_markup(page)
    assert tenant.function("pii")["options"] == first

    follow(page, "Deploy a new version")
    folders.edit_json(folder / "adapter_config.json", base_model_name_or_path="acme/other")
    choose_folder(page, folder)
    press(page, "Deploy")  # the backbone that the form keeps does not vouch for other files
    confirm(page, "Replace")
    expect(page.get_by_role("alert")).to_contain_text("trained on 'acme/other'")
    folders.edit_json(folder / "adapter_config.json", base_model_name_or_path=None, lora_alpha=0)
    choose_folder(page, folder)
    page.get_by_label("Backbone").select_option(label="Automatic")
    page.get_by_label("Isolated").uncheck()
    page.get_by_label("Keep-alive").clear()
    page.get_by_label("SLO: first token").clear()
    page.get_by_label("Force").check()
    press(page, "Deploy")
    confirm(page, "Replace")
    expect(page.locator(".notice")).to_contain_text("lora_alpha is 0")
    off = {"backbone": None, "isolated": False, "keep_alive_s": 60, "slo": {"strict": True}}
    assert tenant.function("pii")["options"] == first | off


def test_a_failed_build_says_why_and_a_fine_tune_has_its_report(page, server, tiny_llama, tmp_path):
    tenant = server.tenant()
    tuned = finetunes.perturbed(tmp_path / "tuned", tiny_llama)
    broken = shutil.copytree(tuned, tmp_path / "broken")
    (broken / "config.json").write_text(json.dumps({"model_type": MARKUP}))
    chats = tmp_path / "chats.jsonl"
    with chats.open("w") as file:
        for number in range(40):
            turns = {"user": f"Question {number}", "assistant": models.CORPUS[number % 4]}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)

    sign_in(page, tenant.key, "deploy")
    page.get_by_label("Name").fill("chat")
    choose_folder(page, broken)
    page.get_by_label("Backbone").select_option("tiny")
    page.get_by_text("More options").click()
    page.get_by_label("Max KL").fill("10")
    page.get_by_label("Calibration").set_input_files(chats)
    press(page, "Deploy")
    expect(page.get_by_role("alert")).to_contain_text("<img src=x")
    assert_no_markup(page)

    choose_folder(page, tuned)
    page.evaluate(RECORD_STAGES)
    press(page, "Deploy")
    follow(page, "Open the function")
    stages = page.evaluate("[...stages]")
    assert stages[0] == "uploading" and len(stages) > 1
    expect(figure(page, "Kind")).to_have_text("Compressed fine-tune")
    report = tenant.function("chat")["report"]
    assert report["calibration"] == "file"
    shown = figure(page, "KL divergence").inner_text(), figure(page, "Smaller by").inner_text()
    assert float(shown[0]) == pytest.approx(report["kl"], abs=1e-4)
    assert float(shown[1][:-1]) == pytest.approx(report["ratio"], abs=0.1)


def test_an_onnx_export_that_is_older_than_its_weights_is_not_deployed(page, server, tmp_path):
    tenant, folder = server.tenant(), classifiers.tiny_encoder(tmp_path)
    classifiers.save_settings(folder, {"modules.json": classifiers.modules("Transformer")})
    (folder / "model.onnx").write_bytes(b"of an earlier model")
    sign_in(page, tenant.key, "deploy")
    page.get_by_label("Name").fill("judge")
    choose_folder(page, folder, "files.*model.onnx")
    os.utime(folder / "model.onnx", (time.time() - 3600,) * 2)
    choose_folder(page, folder, "older than the safetensors")
    press(page, "Deploy")
    expect(page.get_by_role("alert")).to_contain_text("older than the safetensors")
    assert not tenant.get("/v1/functions")["data"]


def test_the_playground_classifies_and_ranks(page, server, tmp_path):
    tenant = server.tenant()
    folder = classifiers.tiny_encoder(tmp_path, id2label={0: MARKUP})
    tenant.deploy(folder, "judge", truncate_prompt_tokens=-1)
    sign_in(page, tenant.key, "playground?model=judge@1")
    say(page, "a b")
    [[probability]] = classifiers.sigmoid(classifiers.reference(folder, ["a b"]))
    expect(page.locator(".answer")).to_contain_text(re.compile(rf"{probability:.4f}.*Time.*Cost"))
    expect(page.locator(".answer")).to_contain_text(MARKUP)
    page.get_by_label("Mode", exact=True).select_option("rank")
    say(page, f"which\nthis\n{MARKUP}")
    body = {"model": "judge", "query": "which", "documents": ["this", MARKUP]}
    results = tenant.call("POST", "/v1/rerank", json=body)["results"]
    lines = (f"{one['relevance_score']:.4f} {one['document']['text']}" for one in results)
    expect(page.locator(".answer p")).to_have_text(" ".join(lines))
    assert_no_markup(page)


def test_the_playground_compares_two_models_and_usage_adds_them_up(page, server, adapter):
    tenant = server.tenant()
    tenant.deploy(adapter, "support")
    sign_in(page, tenant.key, "playground")
    page.get_by_label("Compare with", exact=True).select_option("tiny")
    page.get_by_label("Max tokens").fill("12")
    say(page, MARKUP)
    answers = page.locator(".answer")
    expect(answers).to_contain_text([re.compile(r"TTFT \d.*Cost \$0\.0")] * 2)
    costs = {r["model"]: r["cost"] for r in tenant.get("/v1/usage/records")["data"]}
    for answer, model in zip(answers.all(), ["support", "tiny"], strict=True):
        messages = [{"role": "user", "content": MARKUP}]
        reply = tenant.openai.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=12
        )
        assert answer.locator("p").text_content() == reply.choices[0].message.content
        assert answer.locator(".money").text_content() == f"${costs[model]}"

    # A grammar makes the real model answer with markup.
    def constrain(route):
        schema = {"name": "markup", "schema": {"const": MARKUP}}
        added = {"response_format": {"type": "json_schema", "json_schema": schema}}
        route.continue_(post_data=route.request.post_data_json | added)

    press(page, "Clear")
    page.route("**/chat/completions", constrain)
    page.get_by_label("Max tokens").fill("100")
    say(page, "Markup, please")
    expect(answers).to_contain_text([re.compile(re.escape(MARKUP) + ".*Cost")] * 2)
    assert_no_markup(page)

    page.refusals.add(400)
    page.get_by_label("Mode", exact=True).select_option("completion")
    page.get_by_label("Max tokens").fill("1000000")
    say(page, "Too long")
    expect(page.get_by_role("alert")).to_contain_text(["context"] * 2)
    expect(page.get_by_label("Message")).to_have_value("Too long")

    follow(page, "Usage")
    usage = tenant.usage()
    expect(figure(page, "Spent")).to_have_text(f"${usage['cost']}")
    expect(figure(page, "Balance")).to_have_text(f"${usage['balance']}")
    expect(row(page, "support")).to_contain_text(tenant.get("/v1/usage", model="support")["cost"])
    bars = page.get_by_role("img", name="Spend by day").locator("rect").all_text_contents()
    assert sum(Decimal(bar.partition("$")[2]) for bar in bars) == Decimal(usage["cost"])


def test_an_invoice_shows_money_that_no_float_holds(page, server):
    tenant = server.tenant(credit="0")
    server.admin.call("PUT", f"/admin/tenants/{tenant.name}/terms", json={"monthly_limit": 9e6})
    database, cost_picousd = Database(server.data / "sublet.db"), 8_765_432_100_000_000_001
    id = books.read(database, tenants.get, tenant.name).id
    books.charge(database, "old", id, cost_picousd, books.at("2020-01-09"), model=MARKUP)
    invoices.close_months(database, books.at("2020-02-02"))
    database.close()

    sign_in(page, tenant.key, "invoices")
    follow(page, "January 2020")
    expect(figure(page, "Closing balance")).to_have_text("\N{MINUS SIGN}$8,765,432.100000000001")
    expect(figure(page, "Total")).to_have_text("$8,765,432.10")
    expect(row(page, MARKUP)).to_be_visible()
    assert_no_markup(page)
    with page.expect_download() as download:
        press(page, "Download CSV")
    assert format_usd(cost_picousd) in download.value.path().read_text()


def test_keys_are_made_limited_and_revoked_and_their_scopes_explained(page, server):
    tenant = server.tenant()
    page.refusals.add(401)
    sign_in(page, "sk-sublet-wrong")
    expect(page.get_by_role("alert")).to_be_visible()
    sign_in(page, tenant.key, "keys")
    press(page, "New key")
    confirm(page, "Create", {"Name": MARKUP, "Days until": "2"})
    secret = read_secret(page)
    press(row(page, MARKUP), "Budget")
    assert_no_markup(page)
    confirm(page, "Save", {"Amount": "0.1"})
    expect(row(page, MARKUP)).to_contain_text("$0.00 of $0.10 a month")
    [made] = [key for key in tenant.get("/v1/keys")["data"] if key["name"] == MARKUP]
    assert made["scopes"] == ["infer"] and made["expires_at"] > time.time()

    press(row(page, "this key"), "Rotate")
    expect(page.get_by_role("dialog")).to_contain_text("You are signed in with this key")
    confirm(page, "Rotate")
    read_secret(page)
    expect(row(page, "this key")).to_contain_text("The old one works until")
    assert tenant.http.get("/v1/account").status_code == 200
    press(row(page, "this key"), "Rotate")
    page.get_by_label("The old secret stops").select_option(label="At once")
    confirm(page, "Rotate")
    rotated = read_secret(page)
    page.reload()
    expect(row(page, "this key")).to_be_visible()  # the tab has gone on with the new secret
    assert tenant.http.get("/v1/account").status_code == 401

    press(page, "Sign out")
    sign_in(page, secret, "usage")
    expect(page.locator("main")).to_contain_text("This needs a key with the scope “billing”")
    follow(page, "Playground")
    page.get_by_label("Max tokens").fill("2")
    say(page, "Hello")
    expect(page.locator(".answer")).to_contain_text("Cost needs the scope")

    press(page, "Sign out")
    sign_in(page, rotated, "keys")
    press(row(page, MARKUP), "Revoke")
    confirm(page, "Revoke")
    expect(row(page, MARKUP)).to_have_count(0)
    [left] = server.admin.get(f"/admin/tenants/{tenant.name}/keys")["data"]
    server.admin.call("DELETE", f"/admin/tenants/{tenant.name}/keys/{left['id']}")
    follow(page, "Usage")
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_the_operator_manages_a_tenant_on_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 740})
    name, path = "acme", "/admin/tenants/acme"
    sign_in(page, server.admin_key, "tenants")
    press(page, "New tenant")
    confirm(page, "Create", {"Name": name, "Opening credit": "0.1"})
    assert read_secret(page).startswith("sk-sublet-")
    follow(page, name)
    press(page, "Add credit")
    confirm(page, "Add", {"Amount": "0.2"})
    expect(figure(page, "Balance")).to_have_text("$0.30")
    press(page, "Change terms")
    confirm(page, "Save", {"Monthly limit": "1500"})
    expect(page.get_by_text("Postpaid, up to $1,500.00 a month")).to_be_visible()

    before = server.admin.get(path)
    press(page, "Edit limits")
    confirm(page, "Save", {"Weight": "2.5", "Memory": "1.5", "Isolated": ""})
    changes = {"weight": 2.5, "max_resident_bytes": 3 << 29, "max_isolated": None}
    assert server.admin.get(path) == before | changes
    press(page, "Suspend")
    confirm(page, "Suspend")
    assert server.admin.get(path)["status"] == "suspended"
    press(page, "Resume")
    expect(page.locator("h1")).to_contain_text("active")

    for tab, text in {"Usage": "No calls in", "Invoices": "No invoices", "Keys": "first"}.items():
        follow(page, tab)
        expect(page.locator("main")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    follow(page, "Overview")
    press(page, "Delete")
    press(page.get_by_role("dialog"), "Cancel")
    press(page, "Delete")
    confirm(page, "Delete", {"to confirm": name})
    assert name not in [tenant["name"] for tenant in server.admin.items("/admin/tenants")]


def test_the_operator_adds_prices_and_removes_a_backbone(page, server, tiny_llama):
    sign_in(page, server.admin_key, "backbones")
    follow(page, "Add a backbone")
    choose_folder(page, tiny_llama)
    page.get_by_label("Name").fill("second")
    press(page, "Add")
    follow(page, "See the backbones")
    assert server.admin.get("/admin/backbones/second")["origin"] == tiny_llama.name
    press(row(page, "second"), "Prices")
    confirm(page, "Save", {"Output price": "1.000001"})
    expect(row(page, "second")).to_contain_text("$1.000001")
    press(row(page, "second"), "Remove")
    confirm(page, "Remove")
    assert [backbone["name"] for backbone in server.admin.items("/admin/backbones")] == ["tiny"]


def test_the_operator_sees_workers_and_whose_tokens_ran(page, server, adapter):
    tenant = server.tenant()
    tenant.deploy(adapter, "support")
    page.refusals.add(503)  # a busy machine's worker may answer too late for one refresh
    sign_in(page, server.admin_key, "workers")
    expect(page.locator(".legend")).to_contain_text("KV cache")
    expect(figure(page, "Waiting")).to_have_text("0")
    follow(page.locator("main"), "Timeline")
    press(page, "120 s")
    options = {"max_tokens": 9, "extra_body": {"ignore_eos": True}}
    tenant.openai.completions.create(model="support", prompt=[5, 6, 7], **options)
    lane = page.locator(".lane").filter(has=page.get_by_text(tenant.name, exact=True))
    expect(lane).to_contain_text(re.compile(r"support@1.*\D9 out3 in"))
    expect(lane.get_by_role("img", name="1 cold start, 0 preemptions")).to_be_visible()

    # No call is sure to be preempted, so the route's answer gets such an event.
    def preempt(route):
        found = route.fetch().json()
        work = {"tenant": MARKUP, "model": None, "input_tokens": 1 << 30, "output_tokens": 0}
        found["data"] += [
            {"kind": "preemption", "start": found["now"], "duration_ms": 0, "work": [work]}
        ]
        route.fulfill(json=found)

    page.route("**/timeline?*", preempt, times=1)
    marked = page.locator(".lane").filter(has_text=MARKUP).locator(".preempted")
    expect(marked).to_have_count(1)
    assert_no_markup(page)


def test_the_reference_has_every_route_and_pages_run_no_other_script(page, server, proxy):
    paths = httpx.get(f"{server.url}/openapi.json", timeout=90).json()["paths"]
    page.goto("docs")
    expect(page.locator("details")).to_have_count(sum(map(len, paths.values())))
    page.get_by_label("Search").fill("rollback")
    page.locator("summary", has_text="/rollback").click()
    expect(page.locator("summary", has_text="/healthz")).to_be_hidden()
    expect(row(page, "report.kl")).to_have_count(2)  # of the live version, and of each

    policy = page.goto("console/").headers["content-security-policy"]
    assert page.url == f"{proxy}/console"
    assert "default-src 'none'" in policy and "unsafe" not in policy
    for name in ("routes.py", "%2e%2e/routes.py", "absent.js"):
        assert httpx.get(f"{server.url}/console/{name}", timeout=90).status_code == 404


def test_the_console_sends_the_files_that_the_cli_would(page):
    others = ["README.md", "optimizer.pt", "consolidated.safetensors", "checkpoint-5/config.json"]
    graph = ["onnx/model.onnx", "onnx/model.onnx_data", "onnx/vocab.json", "1_Pooling/config.json"]
    listings = [
        [*SETTINGS_FILES, "model-00001-of-00002.safetensors", *others],
        ["config.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"],
        ["adapter_config.json", "adapter_model.safetensors", "modules.json", *graph],
        ["config.json", "model.safetensors", *graph],
        ["config.json", "model.safetensors", "modules.json", "onnx/config.json", *graph],
        ["model.onnx", "tokenizer.json", *others],
        ["model.safetensors", "vocab.txt", "1_Pooling/config.json", "2_Dense/model.safetensors"],
        ["config_sentence_transformers.json", "2_Dense/config.json", "2_Dense/other.bin", *graph],
        ["adapter_config.json", "adapters.safetensors", "0000100_adapters.safetensors"],
        [
            "tokenizer.json",
            "a/adapter_config.json",
            "a/adapter_model.safetensors",
            "a/additional_chat_templates/tool_use.jinja",
        ],
        [
            "config.json",
            "model.safetensors",
            "model-00001-of-00002.safetensors",
            "a/adapter_config.json",
        ],
        ["config.json", "quantize_config.json", "gptq_model-4bit-128g.safetensors"],
    ]
    page.goto("console")
    script = "async (folders) => folders.map((await import('./console/folder.js')).wanted)"
    assert page.evaluate(script, listings) == [wanted_paths(paths) for paths in listings]
