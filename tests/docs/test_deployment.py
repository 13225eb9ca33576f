"""The Dockerfile and the manifest agree with the server. Neither is built or applied here."""

import json
import re
import tomllib

import yaml

import aserve
from aserve.cli.flags import read_flags
from aserve.cli.main import parse
from aserve.server.options import ServerOptions
from tests.docs.pages import ROOT, read


def test_the_manifest_starts_the_image_and_probes_it():
    deployment, service = yaml.safe_load_all(read("deploy/kubernetes.yaml"))
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    entry = json.loads(re.search(r"^ENTRYPOINT (.*)", read("Dockerfile"), re.M)[1])
    options = read_flags(parse(entry[entry.index("serve") :] + container["args"]), ServerOptions)
    assert (options.host, options.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    probes = [container[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")]
    assert [probe["httpGet"]["path"] for probe in probes] == ["/live", "/live", "/health"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["spec"]["terminationGracePeriodSeconds"] > pause + options.drain_timeout
    assert service["spec"]["selector"] == pod["metadata"]["labels"]


def test_the_image_gets_what_the_package_is_built_from():
    copied = " ".join(re.findall(r"^COPY (.*) \S+$", read("Dockerfile"), re.M)).split()
    assert all((ROOT / name).exists() and f"!{name}\n" in read(".dockerignore") for name in copied)
    project = tomllib.loads(read("pyproject.toml"))["project"]
    assert project["readme"] in copied and project["version"] == aserve.__version__
