"""Renders the Helm chart, with sets of values that between them use every setting."""

import json

import yaml

from tests.deploy.tools import DEPLOY, attempt

CHART = DEPLOY / "helm/shoal"
NAMESPACE = "llm"

POD = {
    "nodeSelector": {"pool": "cpu"},
    "tolerations": [{"key": "dedicated", "operator": "Exists"}],
    "priorityClassName": "system-cluster-critical",
    "podLabels": {"team": "a"},
    "podAnnotations": {"note": "1"},
    "extraEnv": [{"name": "EXTRA", "value": "1"}],
    "antiAffinity": "required",
}
DAEMON = POD | {
    "extraVolumes": [{"name": "extra", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
    "maxUnavailable": "25%",
}
GPU = {"enabled": True, "resource": "nvidia.com/mig-3g.40gb", "runtimeClassName": "nvidia"}
KV_DISK = {"enabled": True, "sizeGiB": 10, "storageClassName": "local"}
VALUE_SETS = {
    "default": {},
    "smallest": {
        "coordinator": {"replicas": 1, "antiAffinity": "none"},
        "worker": {"replicas": 1, "persistence": {"enabled": False}},
        "etcd": {"replicas": 1, "persistence": {"enabled": False}},
        "networkPolicy": {"enabled": False},
    },
    "outside": {
        "etcd": {"endpoints": ["http://etcd-a:2379", "http://etcd-b:2379"]},
        "clusterKeySecret": {"name": "own", "key": "value"},
        "fullnameOverride": "a-name-so-long-that-no-suffix-would-fit-within-the-63-characters",
        "ipv6": True,
    },
    "example": yaml.safe_load((CHART / "examples/llama-3-70b.yaml").read_text()),
    "everything": {
        "image": {"registry": "registry.example/team/", "digest": "sha256:" + "0" * 64},
        "imagePullSecrets": [{"name": "pull"}],
        "cluster": "prod",
        "model": {
            "source": "org/m@v1",
            "name": "1: no",
            "quant": "q8_0",
            "maxContext": 1048576,
            "kvType": "q4_0",
        },
        "modelVolume": {"persistentVolumeClaim": {"claimName": "models"}},
        "hub": {"endpoint": "http://mirror", "offline": True, "tokenSecret": {"name": "hub"}},
        "service": {"type": "NodePort", "grpcPort": 443, "annotations": {"a": "b"}},
        "coordinator": DAEMON | {"config": {"max-queue": 0}, "kvReplicas": 2},
        "worker": DAEMON
        | {"persistence": {"storageClassName": "fast"}, "gpu": GPU, "kvDisk": KV_DISK},
        "prefill": {"replicas": 3, "kvDisk": {"persistent": False}, "config": {"max-batch": 4}},
        "etcd": POD | {"replicas": 5, "affinity": {"nodeAffinity": {}}},
    },
}


def helm(*arguments, values, **options):
    command = ["helm", *arguments, CHART, "--namespace", NAMESPACE, "--values", "-"]
    return attempt(*command, input=json.dumps(values), **options)


def render(values, release="demo"):
    """The objects, by kind and name."""
    result = helm("template", release, values=values)
    assert result.returncode == 0, result.stderr
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {(one["kind"], one["metadata"]["name"]): one for one in objects}


def workloads(objects):
    return [one for (kind, _), one in objects.items() if kind in ("Deployment", "StatefulSet")]


def container_of(workload):
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container
