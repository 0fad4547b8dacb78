"""Hugging Face URIes, against a mock Hub on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from plate_det2.checkpoint.resolve import BACKBONES, resolve_model_path
from plate_det2.errors import InputError

CONTENT = b"weights"
SHA256 = hashlib.sha256(CONTENT).hexdigest()
DEFAULT_URL_PATH = "/me/cells/resolve/main/model.safetensors"


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_paths.append(self.path)
        self.send_response(200)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("X-Linked-Etag", f'"{SHA256}"')
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)


@pytest.fixture
def request_paths(tmp_path, monkeypatch):
    """Point the hub client at a mock Hub and an empty cache, and yield the requested URL paths."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.request_paths = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": url_template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.request_paths
        server.shutdown()


@pytest.mark.parametrize(
    ("uri", "expected_url_path"),
    [
        ("hf://me/cells", DEFAULT_URL_PATH),
        ("hf://models/me/cells", DEFAULT_URL_PATH),
        ("https://huggingface.co/me/cells", DEFAULT_URL_PATH),
        ("hf.co/me/cells", DEFAULT_URL_PATH),
        ("https://hf.co/me/cells/tree/main", DEFAULT_URL_PATH),
        ("hf://me/cells@refs/pr/1", "/me/cells/resolve/refs%2Fpr%2F1/model.safetensors"),
        ("hf://me/cells@v2/a.onnx", "/me/cells/resolve/v2/a.onnx"),
        ("hf-hub:me/cells@v2/a/b.safetensors", "/me/cells/resolve/v2/a/b.safetensors"),
        ("https://huggingface.co/me/cells/blob/v2/a%20b.bin?x=1", "/me/cells/resolve/v2/a%20b.bin"),
    ],
)
def test_uri_downloads_expected_file(uri, expected_url_path, request_paths):
    assert resolve_model_path(uri).read_bytes() == CONTENT
    assert set(request_paths) == {expected_url_path}


@pytest.mark.parametrize("is_offline", [False, True])
@pytest.mark.parametrize("layout", ["symlinks", "xet", "no symlinks"])
def test_cached_file_is_verified(layout, is_offline, request_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", layout == "no symlinks")
    uri = "hf://me/cells/directory/model.safetensors"
    path = resolve_model_path(uri)
    assert path.is_symlink() == (layout != "no symlinks")
    if layout == "xet":
        blob_path = path.resolve()
        blob_path.symlink_to(blob_path.rename(tmp_path / ("e" * 64)))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    assert resolve_model_path(uri) == path
    path.write_bytes(CONTENT.upper())
    with pytest.raises(InputError, match="fails its checksum"):
        resolve_model_path(uri)
    path.resolve().unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert resolve_model_path(uri).read_bytes() == CONTENT


def test_pinned_checksum_overrides_published_checksum(request_paths):
    with pytest.raises(InputError, match=f"expected SHA-256 {BACKBONES['resnet50'][1]}"):
        resolve_model_path("resnet50")


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize("timeout_seconds", [1_500_000_000, 10**12])
def test_large_timeout_does_not_overflow(name, timeout_seconds, request_paths, monkeypatch):
    monkeypatch.setattr(constants, name, timeout_seconds)
    assert resolve_model_path("hf://me/cells").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("uri", "expected_message"),
    [
        ("hf://cells", "Invalid Hugging Face URI"),
        ("hf://buckets/me/cells", "is a bucket"),
        ("me/cells", "no model file"),
        ("hf://me/cells", "Without a network"),
    ],
)
def test_unusable_uri_raises_input_error(uri, expected_message, request_paths, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=expected_message):
        resolve_model_path(uri)
    assert not request_paths
