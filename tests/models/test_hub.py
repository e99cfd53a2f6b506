"""Downloads, from a local server that answers as the hub does."""

import functools
import http.server
import json
import time

import huggingface_hub
import pytest

import querax_models
import servers
from querax_models.hub import Repository

CONFIG = json.dumps({"model_type": "bert"}).encode()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        status, code = {
            "gated": (403, "GatedRepo"),
            "unknown": (404, "RepoNotFound"),
            "forbidden": (403, ""),
        }.get(self.path.split("/")[2], (200, ""))
        if status == 200 and not self.path.endswith("/config.json"):
            status, code = 404, "EntryNotFound"
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", len(CONFIG))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"" if "/broken/" in self.path else CONFIG)


@pytest.fixture
def requests(monkeypatch, tmp_path):
    with servers.serving(Hub, monkeypatch) as server:
        server.requests = []
        download = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=server.url, token=False
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        yield server.requests


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gated", "it is gated"),
        ("unknown", "no such folder or repository"),
        ("forbidden", "403"),
        ("broken", "closed connection|IncompleteRead"),
    ],
)
def test_a_failed_download_gives_one_line_with_the_cause(requests, name, cause):
    with pytest.raises(OSError, match=f"^cannot download some/{name}: .*({cause})") as caught:
        querax_models.load(f"some/{name}")
    assert "\n" not in str(caught.value)


def test_the_hub_is_not_asked_twice_about_a_file(requests):
    def look():
        repository = Repository("some/model")
        return repository.config, repository.find("absent.json")

    assert look() == ({"model_type": "bert"}, None)
    assert requests
    requests.clear()
    assert look() == ({"model_type": "bert"}, None)
    assert not requests
