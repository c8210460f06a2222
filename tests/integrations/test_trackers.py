"""Trackers and uploads reach nobody. Each library is pointed at a server of the test's own."""

import http.server
import importlib.util
import json
import os
import subprocess
import sys
import threading
from types import ModuleType

import pytest

from shapespec import dry_run

JOBS = {
    "wandb": """
import wandb
wandb.login(key="0" * 40)
run = wandb.init(project="p", mode="online", config={"lr": 0.1})
wandb.log({"loss": 0.5})
assert wandb.config.lr == 0.1
run.finish()
""",
    "mlflow": """
import os, mlflow
mlflow.set_tracking_uri(os.environ["SERVER"])
mlflow.set_experiment("e")
with mlflow.start_run() as run:
    mlflow.log_metric("loss", 0.5)
    mlflow.log_artifact(__file__)
assert mlflow.MlflowClient(os.environ["SERVER"]).get_run(run.info.run_id).data.metrics
""",
    "comet_ml": """
import comet_ml
for make in (comet_ml.Experiment, lambda **key: comet_ml.start(online=True, **key)):
    experiment = make(api_key="0" * 25)
    experiment.log_metric("loss", 0.5)
    experiment.end()
""",
    "huggingface_hub": """
import huggingface_hub as hub, transformers
repository = hub.create_repo("me/model", exist_ok=True)
hub.HfApi().upload_folder(repo_id=repository.repo_id, folder_path=".", run_as_future=True).result()
hub.upload_file(path_or_fileobj=__file__, path_in_repo="train.py", repo_id="me/model").commit_url
hub.delete_repo("me/model"), hub.unlike("me/model"), hub.create_tag("me/model", tag="v")
hub.create_commit("me/model", [hub.CommitOperationAdd("a", b"")], commit_message="m")
hub.ModelCard("text").push_to_hub("me/model")
config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
transformers.GPT2Model(config).push_to_hub("me/model")
""",
}


@pytest.fixture
def server():
    class Recorder(http.server.BaseHTTPRequestHandler):
        def answer(self):
            listener.requests.append(f"{self.command} {self.path}")
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = answer

        def log_message(self, *_): ...

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as listener:
        listener.requests = []
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield listener
        listener.shutdown()


# They need the server's answer.
NEEDING = {
    "wandb": "import wandb\nwandb.sweep({'method': 'grid', 'parameters': {'a': {'values': [1]}}})",
    "huggingface_hub": "import huggingface_hub as hub\nhub.run_job(image='i', command=['c'], "
    "namespace='me')",
}


@pytest.mark.parametrize(
    ("library", "source", "status"),
    [*((*each, 0) for each in JOBS.items()), *((*each, 3) for each in NEEDING.items())],
    ids=[*JOBS, *(f"{name} asks" for name in NEEDING)],
)
def test_nothing_is_sent(library, source, status, server, tmp_path):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    url = f"http://127.0.0.1:{server.server_port}"
    endpoints = ("SERVER", "WANDB_BASE_URL", "COMET_URL_OVERRIDE", "HF_ENDPOINT")
    # Whatever is meant for another host comes to our server too, as its proxy.
    proxies = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    environment |= dict.fromkeys((*endpoints, *proxies), url) | {"no_proxy": "127.0.0.1"}
    environment |= {"HOME": str(tmp_path), "WANDB_MODE": "online", "HF_TOKEN": "none"}
    environment["WANDB_API_KEY"] = "0" * 40
    (tmp_path / "train.py").write_text(source)
    command = [sys.executable, "-m", "shapespec", "run", "train.py", "--json=-", "--timeout=200"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert url.removeprefix("http://") in {e["host"] for e in json.loads(done.stdout)["held_back"]}
    reads = (
        ("GET", "HEAD") if library == "huggingface_hub" or status else ()
    )  # it looks for a model card
    assert [request for request in server.requests if not request.startswith(reads)] == []


def test_a_script_can_t_turn_a_tracker_back_on(monkeypatch):
    """With mocks of the libraries, so that it runs where they are not installed."""
    calls = []

    def record(*_, **options):
        calls.append(options)

    wandb, comet = ModuleType("wandb"), ModuleType("comet_ml")
    wandb.init = wandb.login = comet.start = record
    comet.Experiment = type("Experiment", (), {"__init__": record})
    for module in (wandb, comet):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setenv("WANDB_MODE", "online")

    def job():
        assert os.environ["WANDB_MODE"] == "disabled"
        wandb.login(key="secret"), wandb.init(mode="online")
        comet.Experiment(disabled=False), comet.start(online=True)

    report = dry_run(job)
    assert calls == [{"mode": "disabled"}, {"disabled": True}, {"online": False}]
    assert report.status == "ok" and len({each["host"] for each in report.held_back}) == 2
    assert wandb.init is record and os.environ["WANDB_MODE"] == "online"
