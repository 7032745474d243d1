"""The embedded Ray: same bytes as threads, loopback only, and nothing left behind."""

import contextlib
import ipaddress
import json
import os
import subprocess
import sys
import time

import psutil

import reshard
from tests.support import models


def test_embedded_ray_stays_on_loopback_and_out_of_the_home_folder(medium, tmp_path):
    (home := tmp_path / "home").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(home)}
    command = [sys.executable, "-m", "reshard", "convert", medium, tmp_path / "ray", "--tp", "2", "--dtype", "fp16"]
    addresses, children = set(), set()
    with subprocess.Popen([*command, "--ray", "local", "--json"], env=env, stdout=subprocess.PIPE) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                children.update(psutil.Process(job.pid).children(recursive=True))
                for connection in (
                    c for p in (psutil.Process(job.pid), *children) if p.is_running() for c in p.net_connections()
                ):
                    addresses.update(address.ip for address in (connection.laddr, connection.raddr) if address)
            time.sleep(0.1)
        report = json.load(job.stdout)
    assert (report["status"], report["executor"]) == ("done", "ray")
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses), (
        addresses
    )
    assert list(home.iterdir()) == []
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(children, 10)[1])
    reshard.convert(medium, tmp_path / "threads", tp=2, dtype="fp16", ray="off", memory="16MiB", workers=3)
    assert models.contents(tmp_path / "ray", ()) == models.contents(tmp_path / "threads", ())
