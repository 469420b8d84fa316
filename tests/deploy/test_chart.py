"""The chart before a real API server. No container runs."""

import base64
import json
import re

import pytest

from sublet.settings import KEYS, Settings
from testbed.server import wait_until
from tests.support import kubernetes
from tests.support.kubernetes import CHART, EVERYTHING, LEAST, NAMESPACE, one, pods, render
from tests.support.services import required

VARIABLES = {f"SUBLET_{name.upper()}" for name in (*Settings.__struct_fields__, *KEYS)}
# Ours, which take any spec: they check these kinds' versions and metadata, and not their fields.
FOREIGN = (
    ("keda.sh", "v1alpha1", "ScaledObject"),
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("monitoring.coreos.com", "v1alpha1", "ScrapeConfig"),
)


def definition(group, version, kind):
    spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def api():
    with required(), kubernetes.Etcd() as etcd, kubernetes.ApiServer(etcd) as running:
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        metadata = {"name": NAMESPACE, "labels": labels}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
        running.kubectl("create", "-f-", objects=[namespace, *(definition(*k) for k in FOREIGN)])
        # `kubectl wait` fails at once on a definition that has no conditions yet.
        established = "-ojsonpath={.items[*].status.conditions[?(@.type=='Established')].status}"
        wait_until(lambda: running.kubectl("get", "crd", established).count("True") == len(FOREIGN))
        yield running


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


def dry_run(api, objects):
    flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
    return api.kubectl("apply", *flags, "-f-", objects=objects).splitlines()


def variables(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def test_an_api_server_accepts_the_chart_under_the_restricted_standard(api, everything):
    least = render(LEAST)
    for objects in (least, everything):
        assert len(dry_run(api, objects)) == len(objects)
    assert {kind for _, _, kind in FOREIGN} < {each["kind"] for each in everything}
    pods(least)["sublet-cpu"]["spec"]["securityContext"]["runAsUser"] = 0
    with pytest.raises(RuntimeError, match="runAsUser=0"):
        dry_run(api, least)


def test_generated_secrets_outlast_an_upgrade_and_a_given_one_replaces_its_own(api):
    def install(values):
        api.helm("upgrade", "--install", "kept", CHART, "--no-hooks", "-f", "-", values=values)
        found = api.kubectl("get", "secret", "kept-sublet", "kept-sublet-tls", "-o", "json")
        data = [secret["data"] for secret in json.loads(found)["items"]]
        return {key: base64.b64decode(value).decode() for d in data for key, value in d.items()}

    first = install(LEAST)
    assert re.fullmatch(r"sk-admin-\w{48}", first["SUBLET_ADMIN_KEY"])
    assert "PRIVATE KEY" in first["tls.key"] and len(first["SUBLET_CLUSTER_TOKEN"]) == 48
    given = {"SUBLET_ADMIN_KEY": "sk-admin-mine"}
    values = LEAST | {"secrets": {"values": LEAST["secrets"]["values"] | given}}
    assert install(values) == first | given


def test_the_chart_sets_only_settings_and_gives_workers_no_more_than_they_need(
    everything, monkeypatch
):
    for name, pod in pods(everything).items():
        ours = {k: v for k, v in variables(pod).items() if k.startswith("SUBLET_")}
        assert ours.keys() <= VARIABLES
        is_worker = "sublet/pool" in pod["metadata"]["labels"]
        assert ("SUBLET_DATABASE_URL" in ours) != is_worker
        assert ("SUBLET_ADMIN_KEY" in ours) == (name == "sublet-gateway")
        assert ("tls.key" in json.dumps(pod)) == is_worker
    for name, value in variables(pods(everything)["sublet-cuda"]).items():
        monkeypatch.setenv(name, value or "")
    settings = Settings.from_environment()
    assert (settings.device, settings.memory_bytes, settings.preload) == ("cuda", 8e9, False)


def test_every_selector_finds_the_pods_that_it_is_meant_for(everything):
    def selected(labels):
        return [n for n, p in pods(everything).items() if labels.items() <= labels_of(p)]

    def labels_of(pod):
        return pod["metadata"]["labels"].items()

    assert selected(one(everything, "Service", "sublet")["spec"]["selector"]) == ["sublet-gateway"]
    for name in pods(everything).keys() - {"sublet-migrate"}:
        budget = one(everything, "PodDisruptionBudget", name)["spec"]
        assert selected(budget["selector"]["matchLabels"]) == [name]
    policy = one(everything, "NetworkPolicy", "sublet-worker")["spec"]
    workers = {"sublet-cpu", "sublet-cuda", "sublet-vllm"}
    assert set(selected(policy["podSelector"]["matchLabels"])) == workers
    callers = [selected(p["podSelector"]["matchLabels"]) for p in policy["ingress"][0]["from"]]
    assert callers == [["sublet-gateway"], ["sublet-jobs"]]
    for name in workers:
        assert one(everything, "ScaledObject", name)["spec"]["scaleTargetRef"]["name"] == name
        assert "replicas" not in one(everything, "Deployment", name)["spec"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (LEAST | {"s3Url": ""}, "Set s3Url"),
        ({"s3Url": "s3://b"}, "or secrets.existing"),
        (LEAST | {"autoscaling": {"enabled": True}}, "Set autoscaling.prometheusUrl"),
        (EVERYTHING | {"pools": {"cpu": {"enabled": False}}}, "defaultPool must"),
        (LEAST | {"pools": {"gpu": {"enabled": True}}}, "gpu"),
        (LEAST | {"autoscale": {}}, "autoscale"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values, cause):
    with pytest.raises(RuntimeError, match=cause):
        render(values)
