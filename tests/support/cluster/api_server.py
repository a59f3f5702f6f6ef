"""A real kube-apiserver on loopback. No controller, webhook or node runs beside it."""

import gzip
import json
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.servers import REPO, running
from surehand.cli.ports import free_ports

KINDS = ("inferenceservices", "servingruntimes", "clusterservingruntimes")


def program(name):
    found = shutil.which(name, path=f"{REPO}/.venv-cluster/bin:{os.environ['PATH']}")
    assert found, f"{name} is missing. `make test-cluster` installs it."
    return found


class Kubectl:
    def __init__(self, folder):
        self._command = [program("kubectl"), f"--kubeconfig={folder}/kubeconfig"]
        self._command.append(f"--cache-dir={folder}/cache")

    def run(self, *arguments, text=""):
        command = [*self._command, *arguments]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)

    def succeed(self, *arguments, text=""):
        result = self.run(*arguments, text=text)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def try_to_create(self, text):
        flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json"]
        return self.run("create", *flags, "--filename=-", text=text)

    def admitted(self, text):
        """The objects in `text`, as the server would store them."""
        result = self.try_to_create(text)
        assert result.returncode == 0, result.stderr
        return json.loads("[" + result.stdout.replace("\n}\n{", "\n},{") + "]")


def read_crds(folder):
    texts = []
    for kind in KINDS:
        plain = folder / f"serving.kserve.io_{kind}.yaml"
        zipped = plain.with_suffix(".yaml.gz")
        assert plain.exists() or zipped.exists(), f"{plain} is missing, and so is its .gz."
        texts.append(plain.read_bytes() if plain.exists() else gzip.decompress(zipped.read_bytes()))
    return b"\n---\n".join(texts).decode()


@contextmanager
def api_server(folder, crds):
    client, peer, url = (f"127.0.0.1:{port}" for port in free_ports(3))
    _write_credentials(folder, url)
    etcd = [
        program("etcd"),
        "--data-dir=etcd",
        f"--listen-client-urls=http://{client}",
        f"--advertise-client-urls=http://{client}",
        f"--listen-peer-urls=http://{peer}",
        f"--initial-advertise-peer-urls=http://{peer}",
        f"--initial-cluster=default=http://{peer}",
    ]
    api = [
        program("kube-apiserver"),
        f"--etcd-servers=http://{client}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={url.partition(':')[2]}",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certs",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--service-account-issuer=https://{url}",
        "--service-account-key-file=signing.key",
        "--service-account-signing-key-file=signing.key",
        "--token-auth-file=tokens.csv",
        "--anonymous-auth=false",
        "--authorization-mode=RBAC",
    ]
    kubectl = Kubectl(folder)
    with running(etcd, folder), running(api, folder) as server:

        def wait_until(*arguments):
            server.wait_for(lambda: kubectl.run(*arguments).returncode == 0, " ".join(arguments))

        server.wait_for((folder / "certs/apiserver.crt").exists, "the certificate")
        wait_until("get", "--raw=/readyz")
        kubectl.succeed("create", "--filename=-", text=crds)
        wait_until("get", ",".join(KINDS))
        wait_until("create", "serviceaccount", "default")  # A controller's job, and pods need it.
        kubectl.succeed(
            "label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted"
        )
        yield kubectl


def _write_credentials(folder, url):
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "signing.key").write_bytes(key)
    cluster = {"server": f"https://{url}", "certificate-authority": "certs/apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
