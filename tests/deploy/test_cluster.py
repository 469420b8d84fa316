"""The chart's pods as plain processes, with its variables, secrets, probes and queries.

The tests follow one cluster, in order. Only addresses and folders differ from the chart's.
"""

import base64
import contextlib
import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from load.services import HOST, free_port
from sublet_client import builds
from sublet_client.credentials import Credentials
from sublet_client.rest import RestClient
from testbed.server import SUBLET, Tenant, wait_until
from tests.support.kubernetes import CHART, DEPLOY, EVERYTHING, NAMESPACE, one, pods, render
from tests.support.observers import Collector, Prometheus
from tests.support.services import required

PROMPT = "my diagnosis"


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, values):
        super().__init__()
        self.folder, self.objects = folder, render(values)
        self.processes = {}

    def secret(self, name, key):
        value = one(self.objects, "Secret", name)["data"].get(key, "")
        return base64.b64decode(value).decode()

    def start(self, workload, name):
        """Gives its port."""
        pod, folder, port = pods(self.objects)[workload]["spec"], self.folder / name, free_port()
        folder.mkdir()
        [container] = pod["containers"]
        for secret in (v["secret"] for v in pod.get("volumes", ()) if "secret" in v):
            for item in secret["items"]:
                (folder / item["path"]).write_text(self.secret(secret["secretName"], item["key"]))
        fields = {"status.podIP": HOST, "metadata.name": name}
        kept = {k: v for k, v in os.environ.items() if k.startswith(("PATH", "PYTHON"))}
        environment = kept | {"HOME": str(folder), "SUBLET_PORT": str(port)}
        for variable in container["env"]:
            source = variable.get("valueFrom", {})
            if key := source.get("secretKeyRef"):
                value = self.secret(key["name"], key["key"])
            else:
                value = fields[source["fieldRef"]["fieldPath"]] if source else variable["value"]
            value = re.sub("^/(etc|var/lib)/sublet", str(folder), value)
            value = value.replace("0.0.0.0:9000", f"{HOST}:{port}").replace("0.0.0.0", HOST)
            environment[variable["name"]] = value
        with (self.folder / f"{name}.log").open("w") as log:
            command = [SUBLET, *container["args"]]
            process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
        self.processes[name] = process
        self.callback(process.wait)
        self.callback(process.terminate)
        return port

    def log(self, name):
        return [json.loads(line) for line in (self.folder / f"{name}.log").read_text().splitlines()]

    def query(self, pool, trigger):
        triggers = one(self.objects, "ScaledObject", f"sublet-{pool}")["spec"]["triggers"]
        [query] = [each["metadata"]["query"] for each in triggers if each["name"] == trigger]
        return self.prometheus.values(query)

    def alerts(self):
        return {alert["labels"]["alertname"] for alert in self.prometheus.get("alerts")["alerts"]}


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def watch(cluster, ports, key):
    """As the Prometheus Operator would, with the first gateway for the Service."""
    [endpoint] = one(cluster.objects, "ServiceMonitor", "sublet")["spec"]["endpoints"]
    shared = one(cluster.objects, "ScrapeConfig", "sublet")["spec"]["metricsPath"]
    labels = {"namespace": NAMESPACE, "service": "sublet"}
    scrapes = [
        {
            "job_name": path,
            "metrics_path": path,
            "authorization": {"credentials": key},
            "static_configs": [{"targets": [f"{HOST}:{p}" for p in targets], "labels": labels}],
        }
        for path, targets in ((endpoint["path"], ports), (shared, ports[:1]))
    ]
    return Prometheus(scrapes, one(cluster.objects, "PrometheusRule", "sublet")["spec"])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_postgres, shared_redis, shared_minio, tiny_llama):
    """Two gateways, a job worker, a backbone and a tenant, and no worker yet."""
    secrets = {
        "SUBLET_DATABASE_URL": shared_postgres.create_database(),
        "SUBLET_REDIS_URL": shared_redis.url.removesuffix("/0") + "/7",
        **shared_minio.environment,
    }
    with Collector() as collector:
        values = EVERYTHING | {
            "s3Url": f"{shared_minio.create_bucket()}/sublet",
            "secrets": {"values": secrets},
            "drainSeconds": 1,
            "settings": {"s3_endpoint": shared_minio.url, "memory": "512MiB", "device": "cpu"},
            "pools": {"cpu": {"settings": {"device": "cpu"}}, "cuda": {"enabled": True}},
            "env": {
                "AWS_EC2_METADATA_DISABLED": "true",
                "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
                "OTEL_BSP_SCHEDULE_DELAY": 100,
            },
        }
        with required(), Cluster(tmp_path_factory.mktemp("cluster"), values) as running:
            running.collector, key = collector, running.secret("sublet", "SUBLET_ADMIN_KEY")
            running.start("sublet-migrate", "migrate")
            assert running.processes["migrate"].wait() == 0
            ports = [running.start("sublet-gateway", f"gateway-{number}") for number in (0, 1)]
            running.start("sublet-jobs", "jobs")
            scrapers_key = running.secret("sublet", "SUBLET_METRICS_KEY")
            running.prometheus = running.enter_context(watch(running, ports, scrapers_key))
            wait_until(lambda: all(map(is_open, ports)), 60)
            urls = [f"http://{HOST}:{port}" for port in ports]
            admin = running.admin = RestClient(Credentials(urls[0], key))
            builds.build(admin, "/admin/backbones", str(tiny_llama), {"name": "tiny"}, print)
            made = admin.call("POST", "/admin/tenants", json={"name": "acme", "credit": "1"})
            running.tenants = [Tenant(url, "acme", made["api_key"]) for url in urls]
            yield running


def complete(tenant, **headers):
    body = {"model": "tiny", "prompt": PROMPT, "max_tokens": 4, "ignore_eos": True}
    return tenant.http.post("/v1/completions", json=body, headers=headers, timeout=90)


def test_a_gateway_passes_its_probes_with_no_worker(cluster):
    [container] = pods(cluster.objects)["sublet-gateway"]["spec"]["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        url = cluster.admin.http.base_url.join(container[probe]["httpGet"]["path"])
        assert httpx.get(url, trust_env=False).status_code == 200


def test_a_batch_wakes_the_default_pool(cluster):
    tenant, body = cluster.tenants[0], {"model": "tiny", "prompt": "a", "max_tokens": 1}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": body}
    upload = {"files": {"file": ("a.jsonl", json.dumps(line))}, "data": {"purpose": "batch"}}
    file = tenant.call("POST", "/v1/files", **upload)
    fields = {"input_file_id": file["id"], "endpoint": line["url"], "completion_window": "24h"}
    tenant.call("POST", "/v1/batches", json=fields)
    wait_until(lambda: cluster.query("cpu", "batches") == [1])
    assert cluster.query("cuda", "batches") == [0]


def test_held_calls_wake_their_pool_alone_and_are_answered_when_it_is_up(cluster):
    wait_until(lambda: cluster.query("cpu", "demand") == [0])
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(complete, tenant) for tenant in cluster.tenants]
        try:
            wait_until(lambda: cluster.prometheus.values("sum(sublet_held_choices)") == [2])
            wait_until(lambda: 0 < cluster.query("cpu", "demand")[0] <= 1)
            assert cluster.query("cuda", "demand") == cluster.query("cuda", "overflow") == [0]
            wait_until(lambda: "SubletNoWorker" in cluster.alerts())
        finally:
            port = cluster.start("sublet-cpu", "worker")
    assert [call.result().json()["usage"]["completion_tokens"] for call in calls] == [4, 4]
    assert is_open(port)
    wait_until(lambda: cluster.query("cpu", "batches") == [0])


def test_a_trace_runs_from_the_caller_to_the_worker_without_the_prompt(cluster):
    trace, unsampled, caller = "ab" * 16, "ef" * 16, "cd" * 8
    assert complete(cluster.tenants[0], traceparent=f"00-{unsampled}-{caller}-00").is_success
    assert complete(cluster.tenants[0], traceparent="nonsense").is_success
    key = cluster.tenants[0].key
    assert cluster.tenants[0].http.get(f"/v1/models/{key}?key={key}").status_code == 404
    reply = complete(cluster.tenants[0], traceparent=f"00-{trace}-{caller}-01")
    wait_until(lambda: len(cluster.collector.spans(trace)) == 2)
    gateway, worker = sorted(cluster.collector.spans(trace), key=lambda span: span["service.name"])
    assert (gateway["name"], gateway["parent"]) == ("POST /v1/completions", caller)
    assert (worker["service.name"], worker["parent"]) == ("sublet-worker", gateway["id"])
    assert gateway["sublet.request_id"] == worker["sublet.request_id"]
    assert worker["sublet.request_id"] == reply.headers["x-request-id"]
    for name in ("cold", "queue_ms", "load_ms", "prefill_ms"):
        assert worker[f"sublet.{name}"] == reply.json()["sublet"][name]
    assert (worker["sublet.outcome"], worker["sublet.output_tokens"]) == ("length", 4)
    assert not cluster.collector.spans(unsampled)
    assert not any("/metrics" in span["name"] for span in cluster.collector.spans())
    sent = b"".join(cluster.collector.bodies)
    assert PROMPT.encode() not in sent and key.encode() not in sent


def test_every_alert_and_panel_runs_on_metrics_that_exist(cluster):
    prometheus = cluster.prometheus
    texts = [(CHART / "files" / name).read_text() for name in ("alerts.yaml", "dashboard.json")]
    named = set(re.findall(r"sublet_\w+", "".join(texts)))
    wait_until(lambda: named <= set(prometheus.get("label/__name__/values")))
    manual = (DEPLOY.parent / "docs" / "monitoring.md").read_text()
    for name in prometheus.get("label/__name__/values"):
        if ours := re.fullmatch(r"sublet_(\w+?)(_bucket|_sum|_count)?", name):
            assert f"`{ours[1]}`" in manual
    [group] = prometheus.get("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * texts[0].count("- alert:")
    dashboard = one(cluster.objects, "ConfigMap", "sublet-dashboard")["data"]["sublet.json"]
    for panel in json.loads(dashboard)["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$namespace", ".*").replace("$__rate_interval", "1m")
            wait_until(lambda query=query: prometheus.values(query))
    assert prometheus.values("count(sublet_worker_up)") == [1]
    # The held calls were late, and took the tenant's credit under its threshold.
    wait_until(lambda: cluster.alerts() - {"SubletSlosMissed"} == {"SubletLowCredit"})


def test_the_pages_outlast_the_database(cluster, postgres):
    postgres.stop()
    refusal = complete(cluster.tenants[0])
    assert cluster.admin.http.get("/metrics").is_success
    page = cluster.admin.http.get("/metrics/cluster").text
    assert "sublet_database_up 0.0" in page and 'sublet_worker_up{worker="worker-cpu-0"} 1' in page
    wait_until(lambda: "SubletDatabaseDown" in cluster.alerts())
    assert refusal.status_code == 503


def test_every_line_of_every_log_is_json(cluster):
    psutil.Process(cluster.processes["worker"].pid).children()[0].kill()
    wait_until(lambda: any("Restarting" in line["message"] for line in cluster.log("worker")))
    for name in cluster.processes.keys() - {"migrate"}:
        cluster.processes[name].terminate()
        cluster.processes[name].wait()
        assert all(line.keys() >= {"time", "level", "role"} for line in cluster.log(name))
    assert any(line["role"] == "supervisor" for line in cluster.log("worker"))
    failures = [line for line in cluster.log("gateway-0") if "PostgreSQL" in line["message"]]
    assert {line["level"] for line in failures} >= {"warning"}
