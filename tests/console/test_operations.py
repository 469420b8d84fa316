"""The console for releases, calls and money, and when the link, a worker or the user goes wrong."""

import contextlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from sublet.platform.tenants import tenants
from sublet.store.database import Database
from testbed import models
from testbed.batches import jsonl, submit, wait_for
from testbed.server import wait_until
from tests.billing import books
from tests.support.console import (
    MARKUP,
    PATIENCE_MS,
    assert_no_markup,
    choose_folder,
    confirm,
    figure,
    follow,
    press,
    row,
    say,
    sign_in,
)
from tests.support.processes import suspend_between_writes

LOST = "net::ERR_FAILED"
# What sticks out of the window or of its table, and numbers that are on two lines.
OUT_OF_SIGHT = """() => {
    const lines = (node) => {
        const range = document.createRange();
        range.selectNodeContents(node);
        const boxes = [...range.getClientRects()];
        return boxes.some((box) => box.top >= boxes[0].bottom);
    };
    const all = (selector) => [...document.querySelectorAll(selector)];
    const wide = all("html, .scroll").filter((node) => node.scrollWidth > node.clientWidth + 1);
    const broken = all(".money, .alone td:not(:first-child)").filter(lines);
    return [...wide, ...broken].map((node) => node.innerText.slice(0, 80));
}"""
STOP_AT_THE_FIRST_TOKEN = """() => new MutationObserver((_, observer) => {
    if (!document.querySelector(".answer[aria-busy] .measures strong")) return;
    observer.disconnect();
    [...document.querySelectorAll("button")].find(({ innerText }) => innerText === "Stop").click();
}).observe(document, { subtree: true, childList: true })"""


def lose_the_reply(route):
    route.fetch()
    route.abort()


@contextlib.contextmanager
def frozen(server, role):
    suspend_between_writes(server, [process := server.child(role)])
    try:
        yield
    finally:
        process.resume()


def test_a_version_is_held_back_split_compared_and_promoted(
    page, server, adapter, tiny_llama, tmp_path
):
    tenant = server.tenant()
    tenant.deploy(adapter, "support")
    support = shutil.copytree(adapter, tmp_path / "support")
    sales = models.tiny_adapter(tmp_path / "sales", tiny_llama, seed=5)
    sign_in(page, tenant.key, "deploy")
    choose_folder(page, support)
    press(page, "Clear")
    choose_folder(page, sales)
    expect(page.get_by_label("Name")).to_have_value("sales")
    page.get_by_label("Name").fill("support")
    press(page, "Deploy")
    expect(page.get_by_role("dialog")).to_contain_text("Replace support@1?")
    press(page.get_by_role("dialog"), "Cancel")
    assert len(tenant.get("/v1/builds")["data"]) == 1

    page.get_by_label("Hold it back").check()
    page.get_by_text("More options").click()
    page.get_by_label("Labels").fill(f"commit=4f1c, note={MARKUP}")
    press(page, "Deploy")
    follow(page, "Open the function")
    expect(row(page, "support@2")).to_contain_text("commit=4f1c")
    assert_no_markup(page)
    press(page, "Split traffic")
    confirm(page, "Split", {"Version 1": "80", "Version 2": "20"})
    expect(figure(page, "Live version")).to_have_text("1 (80%), 2 (20%)")
    reply = tenant.openai.completions.create(
        model="support@2", prompt="Hi", max_tokens=1, user=MARKUP
    )
    tenant.http.post(
        "/v1/completions", json={"model": "support@2", "prompt": "a", "max_tokens": 10**6}
    )
    page.reload()
    cost = tenant.usage()["cost"]
    expect(row(page, "Version 2")).to_contain_text(re.compile(rf"20%21 / 0.*\${cost}"))
    press(row(page, "support@2"), "Make live")
    confirm(page, "Make live")
    press(page, "Keeping all")
    confirm(page, "Save", {"Versions to keep": "1"})
    assert [(v["version"], v["split"]) for v in tenant.function("support")["versions"]] == [
        (2, None)
    ]

    follow(page, "Version 2")
    expect(row(page, "refused")).to_contain_text("400 context_length_exceeded")
    page.get_by_label("Outcome").select_option("completed")
    press(page, "Find")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_label("Request or reply id").fill(f" {reply.id} ")
    press(page, "Find")
    expect(figure(page, "User")).to_have_text(MARKUP)
    follow(page, "Usage")
    page.get_by_label("Group by").select_option("user")
    expect(row(page, MARKUP)).to_contain_text(cost)
    follow(page, "Prices")
    expect(row(page, "tiny").filter(has_text="flex")).to_contain_text(
        "$0.10$0.05$0.40\N{MULTIPLICATION SIGN}0.50"
    )
    follow(page, "Audit log")
    expect(row(page, "/split")).to_contain_text('{"1":80,"2":20}')
    assert_no_markup(page)

    wait_for(
        tenant.openai,
        submit(tenant.openai, jsonl([{"model": "tiny", "prompt": "a", "max_tokens": 1}])),
    )
    follow(page, "Batches")
    expect(row(page, "completed")).to_contain_text("1 of 1")
    with page.expect_download() as download:
        press(page, "Output")
    assert '"status_code":200' in download.value.path().read_text().replace(" ", "")


def test_a_deploy_names_what_is_wrong_where_it_is_wrong(page, server, adapter, tmp_path):
    tenant, folder = server.tenant(), shutil.copytree(adapter, tmp_path / "support")
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled" / "pytorch_model.bin").write_bytes(b"0")
    page.refusals |= {400, 401}
    sign_in(page, "nobodys")
    expect(page.get_by_role("alert")).to_contain_text("begins with sk-sublet-")
    sign_in(page, f' "Bearer {tenant.key}" ', "deploy")
    choose_folder(page, tmp_path / "pickled")
    press(page, "Deploy")
    expect(page.get_by_role("alert")).to_contain_text("There are no weights here")

    sound = (folder / "adapter_config.json").read_text()
    (folder / "adapter_config.json").write_text("{")
    choose_folder(page, folder)
    for typed, words in (
        ("0", "It must be at least 1."),
        ("1e9", "It must be at most 86,400,000."),
    ):
        page.locator("details").evaluate("(details) => (details.open = true)")
        page.get_by_label("SLO: first token").fill(typed)
        page.get_by_text("More options").click()
        press(page, "Deploy")
        beside = page.get_by_label("SLO: first token").locator("xpath=following-sibling::*[1]")
        expect(beside).to_have_text(words)
        expect(beside).to_be_visible()
    page.get_by_label("SLO: first token").clear()
    press(page, "Deploy")
    expect(page.get_by_role("alert")).to_contain_text("adapter_config.json")
    (folder / "adapter_config.json").write_text(sound)
    press(page, "Deploy")
    expect(page.get_by_role("alert")).to_contain_text("Choose it again")
    follow(page, "Functions")
    expect(row(page, "failed")).to_contain_text("adapter_config.json")


def test_a_build_is_shown_as_it_is_whatever_becomes_of_the_page(page, server, adapter, tiny_llama):
    tenant = server.tenant()
    page.refusals.add(LOST)

    def start(name, folder=adapter, verb="Deploy"):
        choose_folder(page, folder)
        page.get_by_label("Name").fill(name)
        press(page, verb)
        expect(page.get_by_text("It goes on if you leave")).to_be_visible()

    page.clock.install()
    sign_in(page, tenant.key, "deploy")
    with frozen(server, "jobs"):
        start("unheard")
        page.route("**/builds/*", lambda route: route.abort())
        expect(page.get_by_text("The build goes on")).to_be_visible()
        page.clock.fast_forward("10:00")
    wait_until(lambda: tenant.get("/v1/functions")["data"])
    page.unroute("**/builds/*")
    expect(page.get_by_text("unheard@1 is live")).to_be_visible()

    with frozen(server, "jobs"):
        page.reload()
        start("unwanted")
        page.goto("console#/functions")
        page.reload()
        press(row(page, "queued"), "Cancel")
        confirm(page, "Stop the build")
        follow(page, "Deploy")
        start("left")
        press(page, "Sign out")
        sign_in(page, f"'{server.admin_key}'", "backbones/new")
        page.get_by_label("Output price").fill("0,10")
        press(page, "Add")
        expect(page.get_by_text("Write an amount with a dot")).to_be_visible()
        page.get_by_label("Output price").clear()
        page.get_by_text("More options").click()
        page.get_by_label("Context").fill("999999")
        start("overlong", tiny_llama, "Add")
        page.goto("console#/backbones")
        expect(page.locator("#toasts")).to_be_empty()
        page.reload()
        expect(row(page, "overlong")).to_contain_text("queued")
    expect(row(page, "overlong")).to_contain_text("failedThis model has 2,048 positions")
    wait_until(lambda: len(tenant.get("/v1/functions")["data"]) == 2)
    press(page, "Sign out")
    sign_in(page, tenant.key, "builds")
    expect(page.locator("tbody .badge")).to_have_text(["ready", "cancelled", "ready"])


def test_prices_send_only_what_changed_and_the_book_is_kept(page, server, adapter):
    tenant, path = server.tenant(), "/admin/backbones/tiny"
    tenant.deploy(adapter, "blocker")
    before = server.admin.get(path)
    page.refusals.add(409)
    sign_in(page, server.admin_key, "prices")
    press(page, "New rule")
    page.get_by_label("Tenant").select_option(tenant.name)
    confirm(page, "Add", {"Input price": "1", "Output price": "2"})
    assert tenant.get("/v1/prices/tiny")["data"][0]["price_output"] == "2.00"

    follow(page, "Backbones")
    press(row(page, "Upload"), "Prices")
    expect(page.get_by_role("dialog")).to_contain_text(f"overrule them for {tenant.name}")
    server.admin.call(
        "PATCH", path, json={"price_output": "0.7", "price_cached": "0.01"}
    )  # another tab
    confirm(page, "Save", {"Input price": " 0.2 "})
    after = server.admin.get(path)
    prices = ("price_input", "price_cached", "price_output")
    server.admin.call("PATCH", path, json={name: before[name] for name in prices})
    assert [after[name] for name in prices] == ["0.20", "0.01", "0.70"]
    press(row(page, "Upload"), "Remove")
    press(page.get_by_role("dialog"), "Remove")
    expect(page.get_by_role("alert")).to_contain_text(f"{tenant.name}/blocker")
    page.keyboard.press("Escape")
    page.goto("console#/prices")
    press(row(page, tenant.name), "End")
    confirm(page, "End it")
    assert tenant.get("/v1/prices/tiny")["data"][0]["price_output"] == "0.40"


def test_money_moves_once_on_a_bad_link_and_a_debt_outlives_its_tenant(page, server):
    tenant, path, held = server.tenant("debtor", credit="0"), "/admin/tenants/debtor", []
    dialog = page.get_by_role("dialog")
    page.refusals.add(LOST)
    sign_in(page, server.admin_key, "tenants/debtor")
    press(page, "Edit limits")
    dialog.get_by_label("Requests a minute").fill("0")
    press(dialog, "Save")
    expect(dialog.get_by_role("alert")).to_have_text("It must be at least 1.")
    press(dialog, "Cancel")

    def add_credit():
        press(page, "Add credit")
        dialog.get_by_label("Amount").fill("5")
        press(dialog, "Add")

    page.route("**/credits", lambda route: held.append(route), times=1)
    add_credit()
    expect(dialog.get_by_role("button", name="Cancel")).to_be_disabled()
    for _ in range(3):
        page.keyboard.press("Escape")
    expect(dialog).to_be_visible()
    wait_until(lambda: page.wait_for_timeout(0) or held)  # which lets Playwright run the route
    lose_the_reply(held.pop())
    expect(dialog.get_by_role("alert")).to_contain_text("may have happened")
    expect(figure(page, "Balance")).to_have_text("$5.00")
    confirm(page, "Add")
    page.route("**/credits", lose_the_reply, times=1)
    add_credit()
    press(dialog, "Close")
    page.reload()
    press(page, "Add credit")
    expect(dialog).to_contain_text("Your last one, of $5.00, went through")
    press(dialog, "Cancel")
    assert server.admin.get(path)["balance"] == "10.00"

    server.admin.call(
        "POST", "/admin/prices", json={"tenant": "debtor", "price_input": 10**6, "price_output": 0}
    )
    reply = tenant.openai.completions.create(model="tiny", prompt=[5] * 8, max_tokens=1)
    press(page.get_by_role("row").nth(1), "Reverse")
    confirm(page, "Reverse")
    page.goto(f"console#/calls/{reply.id}")
    press(page, "Refund")
    confirm(page, "Refund", {"Amount": "1"})
    expect(figure(page, "Refunded")).to_have_text("$1.00")

    follow(page, "Tenants")
    page.get_by_label("Sort by").select_option("Lowest balance")
    page.get_by_label("Search").fill("DEBT")
    expect(figure(page, "Total spent this month")).to_have_text("$8.00")
    follow(page, "debtor")
    press(page, "Delete")
    expect(dialog).to_contain_text("It owes $2.00.")
    confirm(page, "Delete", {"to confirm": "debtor"})
    follow(page, "Deleted")
    page.get_by_role("link", name="debtor.deleted").click()
    expect(figure(page, "Balance")).to_have_text("\N{MINUS SIGN}$2.00")
    expect(page.locator("main button")).to_have_count(0)
    follow(page, "Invoices")
    follow(page, "This month so far")
    expect(figure(page, "Total")).to_have_text("$7.00")
    expect(row(page, "tiny")).to_contain_text("$1,000,000.00 in")


def test_the_playground_keeps_its_conversation_and_shows_what_each_answer_cost(
    page, server, adapter
):
    tenant = server.tenant()
    tenant.deploy(adapter, "support")
    answers = page.locator(".answer")
    sign_in(page, tenant.key, "playground")
    page.get_by_label("Max tokens").fill("2")
    page.get_by_label("Mode", exact=True).select_option("completion")
    page.get_by_label("System prompt").fill(models.CORPUS[0])
    say(page, " \n ")
    for count in (1, 2):
        with page.expect_request("**/v1/completions") as sent:
            say(page, models.CORPUS[1])
        expect(answers).to_contain_text([re.compile("Version 1.*Cost")] * count)
    assert sent.value.post_data_json["prompt"] == f"{models.CORPUS[0]}\n\n{models.CORPUS[1]}"
    usage = tenant.usage()
    assert usage["requests"] == 2 and usage["cached_tokens"]
    expect(answers.last).to_contain_text(f"({usage['cached_tokens']} cached)")
    follow(page, "Keys")
    page.go_back()
    expect(answers).to_have_count(2)

    def prolong(route):
        longer = {"ignore_eos": True, "max_tokens": 1500, "n": 128}
        route.continue_(post_data=route.request.post_data_json | longer)

    page.route("**/v1/completions", prolong)
    page.evaluate(STOP_AT_THE_FIRST_TOKEN)
    say(page, "Go on")
    expect(answers.nth(2)).to_contain_text(re.compile("Cost.*Stopped"))
    [stopped] = tenant.get("/v1/calls", outcome="cancelled")["data"]
    expect(answers.nth(2).locator(".money")).to_have_text(f"${stopped['cost']}")

    follow(page, "Calls")
    page.get_by_label("Costing at least").fill(stopped["cost"])
    page.get_by_label("Finish reason").fill("cancelled")
    page.get_by_label("From").fill("2020-01-01T00:00")
    page.get_by_label("Refunded").select_option("No")
    press(page, "Find")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_label("Before").fill("2021-01-01T00:00")
    press(page, "Find")
    expect(page.get_by_text("No such calls")).to_be_visible()


def test_an_answer_that_is_stopped_before_any_reply_shows_its_cost(browser, server):
    tenant = server.tenant()
    # The proxy would see that the browser has left only when it had something to pass on.
    with browser.new_context(base_url=f"{server.url}/") as context:
        context.set_default_timeout(PATIENCE_MS)
        sign_in(page := context.new_page(), tenant.key, "playground")
        with frozen(server, "worker"):
            say(page, "Hello")
            wait_until(lambda: tenant.usage()["held"] != "0.00")
            press(page, "Stop")
        expect(page.locator(".answer")).to_contain_text(re.compile("Cost.*Stopped"))
        [call] = tenant.get("/v1/calls", status=499)["data"]
        expect(page.locator(".answer .money")).to_have_text(f"${call['cost']}")


def test_long_names_and_amounts_stay_in_sight_and_whole(page, server, adapter):
    name = "W" * 64
    tenant = server.tenant("w" * 64, credit="0")
    for seconds in (1, 2):
        tenant.deploy(adapter, name, keep_alive_s=seconds)
    server.admin.call("PUT", f"/admin/tenants/{tenant.name}/terms", json={"monthly_limit": 9e6})
    tenant.openai.completions.create(model=name, prompt="Hi", max_tokens=1, user=name)
    with contextlib.closing(Database(server.data / "sublet.db")) as database:
        id = books.read(database, tenants.get, tenant.name).id
        books.charge(
            database, "wide", id, 8_765_432_100_000_000_001, model=name, output_picousd=123_456_789
        )
    page.set_viewport_size({"width": 1024, "height": 768})
    own = ("functions", f"functions/{name}", "calls", "usage", "invoices/current", "keys", "audit")
    for key, routes in (
        (tenant.key, own),
        (server.admin_key, ("tenants", f"tenants/{tenant.name}/usage")),
    ):
        sign_in(page, key)
        for route in routes:
            expect(page.locator("aside")).to_be_visible()
            page.goto(f"console#/{route}")
            page.reload()
            expect(page.locator("tbody tr").first).to_be_visible()
            assert page.evaluate(OUT_OF_SIGHT) == [], route
        press(page, "Sign out")
    page.goto("about:blank")
    page.set_viewport_size({"width": 940, "height": 680})  # a page on its side, within its margins
    page.emulate_media(media="print")
    page.set_content(tenant.download("/v1/invoices/current", format="html").decode())
    page.evaluate("document.body.className = 'alone'")
    assert page.evaluate(OUT_OF_SIGHT) == []


def test_a_hung_or_drained_worker_is_shown_as_it_is_and_a_restart_keeps_the_drain(page, server):
    tenant = server.tenant()
    page.refusals.add(503)

    def call(**more):
        return tenant.openai.completions.create(model="tiny", prompt=[5], **more)

    sign_in(page, server.admin_key, "timeline")
    press(page, "5 s")
    call(max_tokens=1000, n=8, extra_body={"ignore_eos": True})
    expect(page.get_by_text(re.compile(r"^[1-9]\d*% busy"))).to_be_visible()
    worker = server.child("worker")
    worker.suspend()
    try:
        expect(page.get_by_text("This worker does not say")).to_be_visible()  # its lanes moved off
        expect(page.get_by_text(re.compile("^0% busy"))).to_be_visible()
    finally:
        worker.kill()
    press(page, "120 s")
    expect(page.locator("h2 .badge")).to_have_text("up")
    expect(page.get_by_text(re.compile("^0% busy"))).to_be_visible()

    follow(page, "Workers")
    press(page, "Drain")
    expect(page.get_by_role("dialog")).to_contain_text("No other worker takes calls")
    confirm(page, "Drain")
    with ThreadPoolExecutor(1) as background:
        (worker := server.child("worker")).kill()
        wait_until(lambda: server.child("worker").pid != worker.pid and server.worker_status())
        waiting = background.submit(call, max_tokens=1)
        expect(page.get_by_text("No worker takes calls. 1 call held")).to_be_visible()
        press(page, "Stop draining")
        assert waiting.result().usage.completion_tokens == 1
    expect(page.locator(".notice")).to_have_count(0)
