"""A detached process, driven by a script that has no `__main__` guard."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

WORKER = """
import os, sys, time

print("imported")

def describe(parent):
    parent.exchange((parent.receive()(), os.environ["OMP_NUM_THREADS"], os.getsid(0) == os.getpid(), sys.argv[1:]))

def crash(parent):
    os._exit(7)

def linger(parent):
    try:
        parent.exchange(parent.receive())
        while True:
            time.sleep(0.01)
    except KeyboardInterrupt:
        print("saved")
"""


def run_script(folder, body):
    """It returns once the worker has ended too, since that shares the script's standard error."""
    (folder / "worker.py").write_text(WORKER)
    imports = "import os, threading, worker\nfrom sb3_ext.processes.process import DetachedProcess\n"
    (folder / "script.py").write_text(imports + textwrap.dedent(body))
    return subprocess.run([sys.executable, folder / "script.py"], capture_output=True, text=True, timeout=120)


def test_a_worker_has_its_own_session_and_threads_and_does_not_run_the_script_again(tmp_path):
    body = """
        process = DetachedProcess(worker.describe, threads=3)
        print(process.exchange(lambda: "sent"))
        process.reap()
    """
    result = run_script(tmp_path, body)
    assert (result.stdout, result.stderr) == ("imported\n('sent', '3', True, [])\n", "imported\n")


def test_a_workers_death_is_an_error_with_its_status(tmp_path):
    result = run_script(tmp_path, "DetachedProcess(worker.crash, threads=1).exchange(None)")
    assert "WorkerError: exited with status 7" in result.stderr


def test_a_worker_whose_parent_is_killed_gets_to_save(tmp_path):
    body = """
        process = DetachedProcess(worker.linger, threads=1)
        process.exchange(None)
        threading.Timer(0.2, os.kill, [os.getpid(), 9]).start()
        process.exchange(None)
    """
    assert run_script(tmp_path, body).stderr == "imported\nsaved\n"
