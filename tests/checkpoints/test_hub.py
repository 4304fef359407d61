"""The Hub, played by a small server on loopback and reached through the real client."""

import base64
import hashlib
import http.server
import json
import threading

import huggingface_hub
import pytest

import easydel as ed
from tiny import assert_close, load, token_ids

COMMIT = "c" * 40
IDS = token_ids()


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body), "X_Repo_Commit": COMMIT}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        if self.path.startswith("/api/"):
            listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files]
            return self.reply(200, listing if "/tree/" in self.path else {"id": "me/tiny", "sha": COMMIT})
        _, owner, repo, _, revision, name = self.path.split("/", 5)
        if repo == "gated" and self.headers.get("Authorization") != "Bearer secret":
            return self.reply(401, X_Error_Code="GatedRepo")
        if owner != "me":
            return self.reply(404, X_Error_Code="RepoNotFound")
        if revision not in ("main", COMMIT):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if name not in hub.files:
            return self.reply(404) if repo == "mirrored" else self.reply(404, X_Error_Code="EntryNotFound")
        hub.fetched += [name] * (self.command == "GET")
        return self.reply(200, hub.files[name], ETag=hashlib.sha1(hub.files[name]).hexdigest())

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers.get("Authorization") != "Bearer secret":
            return self.reply(401)
        if self.path.endswith("/repos/create"):
            hub.created = json.loads(body)
            return self.reply(200, {"url": f"{hub.url}/me/tiny"})
        if "/preupload/" in self.path:
            modes = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.reply(200, {"files": modes})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.files[line["value"]["path"]]
        return self.reply(200, {"commitUrl": f"{hub.url}/me/tiny/commit/{COMMIT}", "commitOid": COMMIT})


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url, server.fetched = f"http://127.0.0.1:{server.server_port}", []
    server.files = {file.name: file.read_bytes() for file in llama.folder.iterdir()}
    server.files |= dict.fromkeys(["pytorch_model.bin", "modeling_tiny.py", "onnx/model.onnx", "tokenizer.json"], b"{}")
    constants = huggingface_hub.constants
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
    }
    for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client's pauses between retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["me/tiny", "me/mirrored"])
def test_only_the_files_that_are_needed_are_fetched(hub, llama, tmp_path, name):
    ed.explain_sharding(name)
    assert hub.fetched == ["config.json"]
    model = load(name)
    assert hub.fetched == ["config.json", "model.safetensors", "generation_config.json"]
    assert_close(model(IDS).logits, llama.logits(IDS))
    model.save_pretrained(tmp_path / "export")
    assert hub.fetched[3:] == ["tokenizer.json"]


def test_each_failure_names_its_cause_and_fix(hub, tmp_path):
    for name, options, message in [
        ("nobody/tiny", {}, "was not found.*Check the spelling"),
        ("me/gated", {}, "is gated. Accept its terms.*token="),
        ("me/tiny", {"revision": "v9"}, "no branch, tag or commit 'v9'"),
        ("me/tiny", {"local_files_only": True}, "not in the cache.*offline mode"),
    ]:
        with pytest.raises(ed.CheckpointError, match=message):
            load(name, **options)
    model = load("me/gated", token="secret", cache_dir=tmp_path / "elsewhere")
    assert list((tmp_path / "elsewhere").glob("models--me--gated"))
    assert "secret" not in repr(model.origin.value)


def test_without_a_network_the_cache_serves_or_the_error_says_so(hub, llama, tmp_path):
    load("me/tiny")
    hub.shutdown()
    hub.server_close()
    for options in ({}, {"local_files_only": True}):
        model = load("me/tiny", **options)
        assert_close(model(IDS).logits, llama.logits(IDS))
    with pytest.warns(ed.EasyDeLWarning, match="tokenizer was not saved"):
        model.save_pretrained(tmp_path / "export")
    with pytest.raises(ed.CheckpointError, match="Check the network connection"):
        load("me/other")


def test_a_pushed_model_replaces_the_old_weights_and_loads(hub, gpt2):
    url = gpt2.model.push_to_hub("me/tiny", token="secret", private=True, max_shard_size="300KB")
    assert url.endswith(COMMIT)
    assert hub.created.get("private") or hub.created["visibility"] == "private"
    assert not hub.files.keys() & {"model.safetensors", "pytorch_model.bin"}
    assert_close(load("me/tiny")(IDS).logits, gpt2.logits(IDS))
    with pytest.raises(ed.CheckpointError, match="token= that may write"):
        gpt2.model.push_to_hub("me/tiny", token="wrong")


def test_a_plan_counts_a_repositorys_adapter_and_fetches_no_base_weights(hub, llama, tmp_path):
    adapted = llama.model.apply_lora_to_layers(3, "v_proj")
    adapted.save_adapter(tmp_path / "adapter")
    hub.files |= {file.name: file.read_bytes() for file in (tmp_path / "adapter").iterdir()}
    best = ed.plan("me/tiny", "v5e-1", dtype="float32").best
    assert best.weights_bytes == sum(value.nbytes for value in adapted.parameters.values())
    assert best.lora_kwargs is None and "model.safetensors" not in hub.fetched
