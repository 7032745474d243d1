"""Jobs on a real three-node Ray cluster: faults, submission, nightly exports and the deployment's own commands."""

import contextlib
import itertools
import json
import os
import shlex
import signal
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
import yaml

import reshard
from reshard.errors import InputError, WorkersLostError
from tests.support import models
from tests.support.cluster import NODE, ray_cluster
from tests.support.faulty_proxy import faulty_proxy
from tests.support.relay import relay
from tests.support.servers import free_port

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="module")
def head_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("head")


@pytest.fixture(scope="module")
def cluster(s3_endpoint, head_folder):
    """The head runs in a folder of its own, so that /proc/self/cwd is a path that other nodes do not share."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
        patch.setenv("RESHARD_REQUEST_TIMEOUT", "8")
        patch.setenv("RAY_metrics_report_interval_ms", "500")
        with contextlib.chdir(head_folder):
            cluster = stack.enter_context(ray_cluster(dashboard=True))
        for _ in range(2):
            cluster.add_node(**NODE)
        import ray

        ray.init(cluster.address, log_to_driver=False)
        yield cluster
        ray.shutdown()


@pytest.fixture(scope="module")
def undisturbed(medium, tmp_path_factory):
    return models.contents(reshard.convert(medium, tmp_path_factory.mktemp("threads"), tp=2, ray="off").destination)


def without_manifest(files):
    return {name: data for name, data in files.items() if name != "reshard.json"}


@pytest.fixture
def hooks(monkeypatch):
    """Work is handed out once three actors are ready. `hooks[n]` then runs, with the pool, at the n-th result."""
    from reshard.engine.actors import ActorPool

    hand_out, actions = ActorPool._hand_out, {}

    def hooked(pool):
        if pool.most_ready >= 3:
            hand_out(pool)
            for count in [count for count in actions if count <= pool.tasks_by_node.total()]:
                actions.pop(count)(pool)

    monkeypatch.setattr(ActorPool, "_hand_out", hooked)
    yield actions
    assert not actions


def test_from_s3_to_gcs_and_back_on_every_node(cluster, medium, undisturbed, s3, gcs, hooks, tmp_path):
    import ray

    there = reshard.convert(s3.upload(medium, "in"), gcs / "ranks", tp=2, src_option=s3.options, dst_option=gcs.options)
    back = reshard.convert(gcs / "ranks", s3 / "hf", src_option=gcs.options, dst_option=s3.options)
    assert all((report.executor, len(report.tasks_by_node)) == ("ray", 3) for report in (there, back))
    assert without_manifest(gcs.files("ranks")) == undisturbed
    assert without_manifest(s3.files("hf")) == models.contents(reshard.convert(medium, tmp_path, ray="off").destination)
    assert ray.is_initialized()


def busy_node(cluster, pool):
    """A node other than the head whose actor has work."""
    busy = {member.node for member in pool.members if member.tasks}
    return next(node for node in cluster.worker_nodes if node.node_id in busy)


def processes_of(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [raylet, *raylet.children(recursive=True)]


@pytest.mark.parametrize("fault", ["kill an actor", "kill a node", "freeze a node", "freeze a raylet", "add a node"])
def test_a_fault_in_mid_job(cluster, medium, undisturbed, s3, hooks, fault, monkeypatch):
    monkeypatch.setenv("RESHARD_SILENCE_TIMEOUT", "8")
    source, frozen, lost = s3.upload(medium, "in"), [], []

    def strike(pool):
        node = busy_node(cluster, pool)
        if fault == "kill an actor":
            next(process for process in processes_of(node) if "_Actor" in process.cmdline()[0]).kill()
        elif fault == "kill a node":
            cluster.remove_node(node, allow_graceful=False)
        elif fault == "add a node":
            lost.append(cluster.add_node(**NODE))
            while pool.most_ready < 4:
                pool._grow()
                pool._collect()
        else:
            lost.append(node)
            frozen.extend(processes_of(node)[: 1 if fault == "freeze a raylet" else None])
            for process in frozen:
                process.send_signal(signal.SIGSTOP)

    hooks[1] = strike
    monkeypatch.setattr("reshard.engine.driver._REMOTE_LANES", 1)
    try:
        with relay(s3.options["endpoint_url"], 0.001, 80e6) as slow:
            report = reshard.convert(source, s3 / "out", tp=2, src_option={"endpoint_url": slow}, dst_option=s3.options)
    finally:
        for process in frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)
        for node in lost:
            cluster.remove_node(node, allow_graceful=False)
        while len(cluster.worker_nodes) < 2:
            cluster.add_node(**NODE)
    assert len(report.tasks_by_node) == 4 if fault == "add a node" else report.retries or fault == "freeze a raylet"
    assert without_manifest(s3.files("out")) == undisturbed


def test_an_actor_dies_in_a_call_of_several_tasks(cluster, medium, undisturbed, tmp_path, monkeypatch):
    import ray

    from reshard.engine.actors import ActorPool

    hand_out, lost = ActorPool._hand_out, []

    def hand_out_and_kill(pool):
        if not lost and (victim := next((member for member in pool.members if member.ready), None)):
            # Frozen first, so that it cannot finish the call.
            process = psutil.Process(ray.get(victim.handle.__ray_call__.remote(lambda actor: os.getpid())))
            process.suspend()
            hand_out(pool)
            lost.extend(victim.tasks)
            process.kill()
        hand_out(pool)

    monkeypatch.setattr(ActorPool, "_hand_out", hand_out_and_kill)
    monkeypatch.setattr("reshard.engine.driver._SHARED_DISK_LANES", 1)
    report = reshard.convert(medium, tmp_path, tp=2, workers=2)
    assert report.retries == len(lost) > 1
    assert 0 < report.starting_seconds < report.seconds - report.moving_seconds
    assert models.contents(tmp_path) == undisturbed


def test_a_faulty_store_and_the_metrics(cluster, medium, undisturbed, s3, hooks):
    import ray

    passing = itertools.cycle(["503", None, None, "cut", None, None, "lost", None, None])
    faults, scraped = itertools.chain(itertools.islice(passing, 8), ["hang"], passing), []

    def fault(method, path):
        return next(faults) if "partNumber" in path or "/in/model-" in path else None

    def scrape(pool):
        deadline, headers = time.monotonic() + 30, {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        urls = [f"http://127.0.0.1:{node['MetricsExportPort']}/metrics" for node in ray.nodes() if node["Alive"]]
        while "ray_reshard_bytes_total" not in "".join(scraped) and time.monotonic() < deadline:
            for url in urls:
                with contextlib.suppress(OSError):  # A new node takes a while to serve its metrics.
                    scraped.append(urllib.request.urlopen(urllib.request.Request(url, headers=headers)).read().decode())
            time.sleep(0.5)

    hooks[3] = scrape
    with faulty_proxy(s3.options["endpoint_url"], fault) as proxy:
        options = {"endpoint_url": proxy}
        report = reshard.convert(s3.upload(medium, "in"), s3 / "out", tp=2, src_option=options, dst_option=options)
    assert report.retries and without_manifest(s3.files("out")) == undisturbed
    assert all(f"ray_reshard_{name}_total" in "".join(scraped) for name in ("bytes", "tasks"))


def test_a_local_path_that_only_the_drivers_node_has(cluster, medium, undisturbed, head_folder, tmp_path):
    (head_folder / "model").symlink_to(medium)
    with contextlib.chdir(head_folder):
        assert len(reshard.convert("/proc/self/cwd/model", tmp_path / "out", tp=2).tasks_by_node) == 1
    assert models.contents(tmp_path / "out") == undisturbed
    with contextlib.chdir(tmp_path), pytest.raises(InputError, match="do not share the local path /proc/self/cwd/mine"):
        reshard.convert(medium, "/proc/self/cwd/mine", tp=2)
    assert list((tmp_path / "mine").iterdir()) == []


def test_workers_that_never_arrive(cluster, tiny, tmp_path, monkeypatch):
    from ray.util.placement_group import placement_group, remove_placement_group

    monkeypatch.setenv("RESHARD_WORKER_TIMEOUT", "2")
    everything = placement_group([{"CPU": 1}] * 3)
    try:
        assert everything.wait(60)
        with pytest.raises(WorkersLostError, match="no worker arrived in 2 s"):
            reshard.convert(tiny(), tmp_path)
    finally:
        remove_placement_group(everything)


def test_submit_gives_the_jobs_report_and_status(cluster, tiny, s3, cli, tmp_path):
    from ray.job_submission import JobSubmissionClient

    source, submit = s3.upload(tiny(), "a b"), ["submit", "--address", cluster.dashboard]
    drops = itertools.chain([None] * 9, ["lost"], itertools.repeat(None))
    with faulty_proxy(cluster.dashboard, lambda method, path: next(drops) if "/api/jobs/r" in path else None) as proxy:
        result = cli("submit", "--address", proxy, "convert", source, s3 / "$(out); '", "--tp", 2, "--json")
    report = json.loads(result.stdout)
    assert (report["status"], report["executor"]) == ("done", "ray")
    assert "Found    llama" in result.stderr and "Lost the cluster" in result.stderr
    assert reshard.diff(tiny(), s3 / "$(out); '", dst_option=s3.options).equal
    info = JobSubmissionClient(cluster.dashboard).get_job_info(report["job_id"])
    told = f"{info.entrypoint}{info.runtime_env}{info.metadata}{result.stderr}"
    assert not any(os.environ[name] in told for name in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN"))
    assert "valid sizes" in cli(*submit, "convert", source, s3 / "out", "--tp", 3, status=2).stderr
    assert "Submitted reshard-" in cli(*submit, "--no-wait", "inspect", source).stdout
    assert "token" in cli(*submit, "inspect", source, status=1, env=os.environ | {"RAY_AUTH_TOKEN": "wrong"}).stderr
    assert "cannot reach" in cli("submit", "--address", f"127.0.0.1:{free_port()}", "inspect", source, status=1).stderr
    assert "secret" in cli(*submit, "inspect", source, "--src-option", "secret=x", status=2).stderr


def test_the_deployments_own_commands_over_three_nights(cluster, tiny, s3, tmp_path):
    import subprocess

    from ray.job_submission import JobSubmissionClient

    def manifest(name):
        return next(yaml.safe_load_all((DEPLOY / name).read_text()))

    for name, text in manifest("job-config.yaml")["data"].items():
        (tmp_path / name).write_text(text.replace("s3://example-", s3 / "").replace("keep: 7", "keep: 2"))
    client = JobSubmissionClient(cluster.dashboard)

    def as_kuberay_does(entrypoint):
        job = client.submit_job(entrypoint=entrypoint.replace("/etc/reshard", shlex.quote(str(tmp_path))))
        while not client.get_job_status(job).is_terminal():
            time.sleep(0.2)
        assert client.get_job_status(job) == "SUCCEEDED", client.get_job_logs(job)

    def night(step):
        source = tiny("mistral", dtype="bfloat16", num_hidden_layers=step // 1000)
        s3.upload(source, f"runs/llama/checkpoint-{step}")
        return source

    first = night(1000)
    as_kuberay_does(manifest("rayjob.yaml")["spec"]["entrypoint"])
    assert reshard.diff(first, s3 / "models/llama-tp2", dst_option=s3.options).equal
    as_kuberay_does(manifest("raycronjob.yaml")["spec"]["jobTemplate"]["entrypoint"])
    [container] = manifest("cronjob.yaml")["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    local = {"python": sys.executable, "http://ray-head-svc:8265": cluster.dashboard}
    command = [local.get(word, word.replace("/etc/reshard", str(tmp_path))) for word in container["command"]]
    for step in (2000, 3000):
        last = night(step)
        subprocess.run(command, check=True)
    for root in ("models/hf", "models/vllm-tp2"):
        assert s3.store(root).listing().folders == ["step-2000", "step-3000"]
        assert s3.store(root).get("LATEST")[0] == b"step-3000\n"
    assert reshard.diff(last, s3 / "models/hf/step-3000", dst_option=s3.options).equal
