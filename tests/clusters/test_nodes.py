"""Nodes that share nothing, and nodes that are not there yet."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from helpers import COMMAND, ROOT, history, python, write_experiment
from servers import RAY_START, local_cluster, namespace, running, wait_until

pytestmark = pytest.mark.slow

# Three learners do not fit on one node, so at least one is away from the driver and its peers.
EXPERIMENT = """
env: corridor.py:Corridor
run: mine.py:Mine
stop: {iterations: 4}
config: {seed: 0, num_env_runners: 1, num_learners: 3, normalize_observations: true}
"""
# Workers meet `a2c` first in a pickle, and each node has its copy in another place.
MINE = """
from a2c import A2C
class Mine(A2C): ...
"""
WEIGHTS = """python -c '
import sys
from rollcast.policy.policy import read_policy
from rollcast.storage.runs import find_checkpoint
policy = read_policy(find_checkpoint(sys.argv[1], "latest"))
print([weight.tolist() for weight in policy["weights"].values()])'
""".strip()


def test_nothing_relies_on_one_machine(s3, tmp_path):
    for name in ("corridor.py", "a2c.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "own.yaml").write_text(EXPERIMENT)
    commands = [
        "rollcast submit own.yaml --out unshared",
        "rollcast jobs resume $(rollcast submit own.yaml stop.iterations=2 --out s3://bucket/run) "
        "stop.iterations=4",
        "rollcast train own.yaml --cpus 4 --out alone",
        f"{WEIGHTS} s3://bucket/run",
        f"{WEIGHTS} alone",
    ]
    script = Path(__file__).with_name("two_machines.py")
    done = subprocess.run(
        [*namespace("--net", "--mount"), COMMAND[0], script, json.dumps(commands)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    unshared, *others = json.loads(done.stdout.splitlines()[-1])
    assert (unshared[0], "The node 10.77.0.2 cannot see" in unshared[2]) == (2, True), unshared[2]
    assert not (tmp_path / "unshared").exists()
    assert [status for status, _, _ in others] == [0] * 4, [told for _, _, told in others]
    assert others[2][1] == others[3][1]


ANNOUNCE_A_NODE_GROUP = """
import sys, ray
from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig
group = NodeGroupConfig(name="workers", resources={"CPU": 2}, max_count=1)
config = ClusterConfig(node_group_configs=[group]).SerializeToString()
ray._raylet.GcsClient(sys.argv[1]).report_cluster_config(config)
"""


def test_a_trial_waits_for_an_autoscalers_nodes_and_says_so(tmp_path):
    """The test plays the autoscaler: it tells the head what it may add, and later adds it."""
    config = {"num_env_runners": 3, "env_config": {"pay": 1}}
    file, told = write_experiment(tmp_path, config), tmp_path / "stderr"
    with local_cluster(workers=0, cpus=1) as (terminal, _), told.open("w") as stderr:
        head, terminal = terminal["RAY_HEAD"], terminal | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        python(ANNOUNCE_A_NODE_GROUP, head, env=terminal)
        train = [*COMMAND, "train", file, "--out", tmp_path / "run", "--address", head]
        with running(*train, env=terminal, stderr=stderr) as driver:
            wait_until(lambda: "waiting" in told.read_text() or driver.poll() is not None)
            assert "nodes with 3 CPUs, and the cluster now has 1 CPUs" in told.read_text()
            ports = ["--min-worker-port=0", "--max-worker-port=0"]
            node = [*RAY_START, "--block", f"--address={head}", "--num-cpus=2", *ports]
            with running(*node, env=terminal):
                assert driver.wait(300) == 0, told.read_text()
    assert len(history(tmp_path / "run")) == 4
