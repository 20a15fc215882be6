"""What `cluster/` holds for clouds, checked as far as can be without one."""

import os
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from helpers import ROOT, history
from rollcast.algorithms.base.placement import Placement
from rollcast.experiment import presets, resolve
from rollcast.settings import overrides, references
from servers import RAY_START

CLUSTER = ROOT / "cluster"


def manifest(name):
    return yaml.safe_load((CLUSTER / f"kuberay/{name}.yaml").read_text())["spec"]


def test_the_ray_up_file_fits_rays_schema_and_scales_both_kinds_of_worker():
    config = prepare_config(yaml.safe_load((CLUSTER / "aws.yaml").read_text()))
    validate_config(config)
    with pytest.raises(Exception, match="max_wrkers"):
        validate_config(config | {"max_wrkers": 1})
    scaled = [kind for kind in config["available_node_types"].values() if kind["max_workers"]]
    assert ["GPU" in kind["resources"] for kind in scaled] == [False, True]


def test_the_kuberay_clusters_run_this_ray_with_the_secret():
    job, service = manifest("job"), manifest("service")
    for spec in (manifest("cluster"), job["rayClusterSpec"], service["rayClusterConfig"]):
        assert spec["authOptions"] == {"mode": "token"}
        assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
        for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
            (container,) = group["template"]["spec"]["containers"]
            assert container["envFrom"] == [{"secretRef": {"name": "rollcast"}}]


def test_the_rayjobs_experiment_resolves_and_fits_its_nodes():
    job = manifest("job")
    _, _, preset, *words = shlex.split(job["entrypoint"])
    changes = overrides.parse([word for word in words if "=" in word])
    _, (plan,) = resolve.load(presets.find_experiment(preset), changes)
    nodes = []
    for group in job["rayClusterSpec"]["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        nodes.append({"CPU": int(limits["cpu"]), "GPU": int(limits.get("nvidia.com/gpu", 0))})
    Placement.of(plan.settings).check_fits(nodes)


def test_the_rayservices_config_builds_an_application(build, tmp_path):
    config = ServeDeploySchema(**yaml.safe_load(manifest("service")["serveConfigV2"]))
    (application,) = config.applications
    arguments = application.args | {"path": build().save_to_path(tmp_path)}
    built = references.load(application.import_path)(arguments)
    assert isinstance(built, ray.serve.Application)


def test_the_dockerfile_copies_all_that_the_package_needs():
    lines = (CLUSTER / "Dockerfile").read_text().splitlines()
    copied = {name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    linked = {
        path.resolve().name for path in (ROOT / "src/rollcast").iterdir() if path.is_symlink()
    }
    assert copied == {"pyproject.toml", "constraints.txt", project["readme"], "src", *linked}
    (install,) = [line for line in lines if "pip install" in line]
    assert set(install.split("[")[1].split("]")[0].split(",")) <= {
        *project["optional-dependencies"]
    }


@pytest.mark.slow
def test_the_slurm_script_trains_with_stand_ins_for_slurms_commands(tmp_path):
    quiet = "--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0"
    commands = {
        "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
        "srun": 'shift 3; exec "$@"',
        "ray": f'shift; exec {shlex.join(RAY_START)} {quiet} "$@"',
    }
    for name, script in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_JOB_NODELIST": "two",
        "SLURM_CPUS_PER_TASK": "1",
    }
    train = ["train", "cartpole", "stop.iterations=2", "config.num_env_runners=2", "--out", "run"]
    job = subprocess.Popen(
        ["bash", CLUSTER / "slurm.sh", *train], cwd=tmp_path, env=environment, process_group=0
    )
    try:
        assert job.wait(300) == 0
    finally:
        os.killpg(job.pid, signal.SIGTERM)  # as Slurm ends a job's steps
    assert len(history(tmp_path / "run")) == 2
