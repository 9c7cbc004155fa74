"""Tests the manifests against a real API server, and reads the Dockerfile. Neither KubeRay nor Docker runs here."""

import configparser
import re
import subprocess

import pytest
import yaml
from conftest import ROOT, free_port, program, running, shared, wait_for
from packaging.requirements import Requirement

FOLDERS = ["base", "volume", "s3", "cpu-demo", "interactive"]
SETTINGS = dict(
    line.split("=") for line in (ROOT / "cluster/settings/settings.env").read_text().split("\n") if "=" in line
)
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def build(folder):
    return subprocess.check_output([program("kustomize"), "build", ROOT / "cluster" / folder], text=True)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, crds = tmp_path_factory.mktemp("kube"), sorted(shared("kuberay").glob("*.yaml"))
    client, peer, port = (free_port() for _ in range(3))
    store, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
    etcd = [
        program("etcd"),
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
    ]
    etcd += [
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    subprocess.run([program("openssl"), "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text("secret,test,1,system:masters\n")
    server = [program("kube-apiserver"), f"--etcd-servers={store}", f"--secure-port={port}", f"--cert-dir={folder}"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += [f"--token-auth-file={folder}/tokens", "--service-account-issuer=test"]
    server += [f"--service-account-key-file={folder}/key", f"--service-account-signing-key-file={folder}/key"]
    line = [program("kubectl"), f"--server=https://127.0.0.1:{port}", "--token=secret", "--insecure-skip-tls-verify"]

    def call(*arguments, text=None):
        return subprocess.run([*line, f"--cache-dir={folder}", *arguments], input=text, capture_output=True, text=True)

    with running(etcd, folder / "etcd.log") as first, running(server, folder / "server.log") as second:
        wait_for(lambda: call("get", "namespace", "default").returncode == 0, "the API server", 90)
        for crd in crds:
            assert call("create", "-f", crd).returncode == 0
        wait_for(lambda: call("get", "rayjobs,rayclusters").returncode == 0, "the CRDs")
        yield lambda text: call("create", "--dry-run=server", "--validate=strict", "-f", "-", text=text)
        first.kill()
        second.kill()


@pytest.mark.slow
@pytest.mark.parametrize("folder", FOLDERS)
def test_the_api_server_accepts_it_and_would_not_with_a_misspelt_field(kubectl, folder):
    accepted = kubectl(build(folder))
    assert accepted.returncode == 0, accepted.stderr
    assert "maxReplicsa" in kubectl(build(folder).replace("maxReplicas", "maxReplicsa")).stderr


@pytest.mark.parametrize("folder", FOLDERS)
def test_what_only_the_operator_would_check(folder):
    (resource,) = (part for part in yaml.safe_load_all(build(folder)) if part["kind"].startswith("Ray"))
    cluster = resource["spec"].get("rayClusterSpec", resource["spec"])
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    assert {group["template"]["spec"]["containers"][0]["image"] for group in groups} == {SETTINGS["IMAGE"]}
    assert (cluster["rayVersion"], cluster["authOptions"]) == (SETTINGS["RAY_VERSION"], {"mode": "token"})
    assert [(group["replicas"], group["minReplicas"]) for group in groups[1:]] == [(0, 0)]
    assert not any("restartPolicy" in group["template"]["spec"] for group in groups)
    assert len(resource["metadata"]["name"]) <= 47
    for pod in (group["template"]["spec"] for group in groups):
        mounts = {mount["mountPath"]: mount for mount in pod["containers"][0]["volumeMounts"]}
        assert {mount["name"] for mount in mounts.values()} == {volume["name"] for volume in pod["volumes"]}
        assert not mounts["/cache"].get("readOnly")
        assert pod["securityContext"]["fsGroup"] == 1000


def test_the_image_has_the_packages_version_and_pins_releases_that_the_package_accepts():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lines = [line for line in config["options"]["install_requires"].splitlines() if line]
    accepted = {requirement.name: requirement.specifier for requirement in map(Requirement, lines)}
    pinned = dict(re.findall(r"(torch\w*)==([\d.]+)", DOCKERFILE)) | {"ray": SETTINGS["RAY_VERSION"]}
    assert pinned.keys() == {"torch", "torchvision", "ray"}
    assert all(version in accepted[name] for name, version in pinned.items())
    assert SETTINGS["IMAGE"].endswith(f":{config['metadata']['version']}")


def test_the_image_finds_the_driver_on_gke_and_keeps_within_the_pod():
    lines = DOCKERFILE.replace("\\\n", " ").splitlines()
    variables = dict(pair.split("=") for line in lines if line.startswith("ENV ") for pair in line.split()[1:])
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    assert all(variables[name].startswith("/cache/") for name in ("EVOSEED_CACHE", "HF_HOME", "TORCH_HOME"))
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in variables  # with it, Ray refuses to start a worker node
    job = yaml.safe_load((ROOT / "cluster/base/rayjob.yaml").read_text())
    (worker,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    assert int(variables["TORCHINDUCTOR_COMPILE_THREADS"]) <= int(worker["resources"]["limits"]["cpu"])
