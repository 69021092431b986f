"""The real hub client, against a server of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import sb3_ext
from sb3_ext.errors import InputError

constants = pytest.importorskip("huggingface_hub.constants")
COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.requests.append(path)
        hashes = {name: hashlib.sha1(contents).hexdigest() for name, contents in files.items()}
        if self.server.fault is not None and self.server.faulty_path in path:
            return self.server.fault(self)
        if "/owner/agent" not in path:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
            return self.answer(200, json.dumps(tree).encode(), {})
        if path.startswith("/api/"):
            if not path.endswith("/main"):
                return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
            info = {"id": "owner/agent", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(info).encode(), {})
        name = path.rpartition("/")[2]
        return self.answer(200, files[name], {"ETag": f'"{hashes[name]}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def do_CONNECT(self):
        self.answer(407, b"", {})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests, server.fault, server.faulty_path = {}, [], None, "/"
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_agent_in_the_zoos_hub_layout(hub, make_run):
    run = make_run(env_id="Pendulum-v1", normalize=True)
    hub.files = {
        "a2c-Pendulum-v1.zip": run.zip.read_bytes(),
        "vec_normalize.pkl": (run.settings / "vecnormalize.pkl").read_bytes(),
        "env_kwargs.yml": b"{g: 5.0, render_mode: rgb_array}",
        "train_eval_metrics.zip": b"large",
        "replay.mp4": b"large",
    } | {name: (run.settings / name).read_bytes() for name in ("config.yml", "args.yml")}
    agent, observation = sb3_ext.load("hf://owner/agent"), np.ones(3, np.float32)
    expected = run.model.predict(run.normalizer.normalize_obs(observation), deterministic=True)[0]
    assert agent.predict(observation, deterministic=True)[0] == expected
    assert agent.make_env().get_attr("g") == [5.0]
    assert not any(path.endswith(("metrics.zip", ".mp4")) for path in hub.requests)
    assert sb3_ext.load("hf://owner/agent@main/a2c-Pendulum-v1.zip").normalizer is not None


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://owner/other", "no such repository"),
        ("hf://owner/agent@v9", "no such revision"),
        ("hf://owner/agent", "no model"),
        ("hf://owner", "expected hf://owner/name"),
        ("hf://owner/agent/../x", "expected hf://owner/name"),
    ],
)
def test_a_wrong_address_is_named(hub, address, cause):
    hub.files = {"README.md": b"Nothing here"}
    with pytest.raises(InputError, match=f"{address}.*{cause}"):
        sb3_ext.load(address)


FAULTS = {
    "gated": (lambda hub: hub.answer(403, b"{}", {"X-Error-Code": "GatedRepo"}), "is gated"),
    "forbidden": (lambda hub: hub.answer(403, b"{}", {}), "cannot be downloaded: .*403"),
    "a login page": (lambda hub: hub.answer(200, b"<html>", {}), "cannot be downloaded: .+"),
    "hung up": (lambda hub: None, "cannot be downloaded: .+"),
}


@pytest.mark.parametrize(
    ("fault", "path"), [*((fault, "/api/") for fault in FAULTS), ("gated", "/resolve/"), ("forbidden", "/resolve/")]
)
def test_a_failing_hub_gets_one_message(hub, fault, path):
    hub.files, hub.faulty_path = {"model.zip": b"weights"}, path
    hub.fault, cause = FAULTS[fault]
    with pytest.raises(InputError, match=f"^hf://owner/agent: [^\n]*{cause}[^\n]*$"):
        sb3_ext.load("hf://owner/agent")


@pytest.fixture
def client(monkeypatch):
    """Has the hub's library make its HTTP client with other settings."""
    from huggingface_hub import close_session
    from huggingface_hub.utils import _http

    def configure(**settings):
        close_session()
        monkeypatch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", lambda: httpx.Client(trust_env=False, **settings))

    httpx = pytest.importorskip("httpx2")
    yield configure
    close_session()


def test_a_refusing_proxy_is_named(hub, client, monkeypatch):
    client(proxy=constants.ENDPOINT)
    monkeypatch.setattr(constants, "ENDPOINT", constants.ENDPOINT.replace("http:", "https:"))
    with pytest.raises(InputError, match=r"cannot be downloaded: ProxyError: 407"):
        sb3_ext.load("hf://owner/agent")


def test_a_timeout_is_named(hub, client):
    def be_impatient(request):
        request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), 0.05)

    given_up = threading.Event()
    hub.fault = lambda _: given_up.wait(10)
    client(event_hooks={"request": [be_impatient]})
    with pytest.raises(InputError, match=r"cannot be downloaded: \w+Timeout"):
        sb3_ext.load("hf://owner/agent")
    given_up.set()
