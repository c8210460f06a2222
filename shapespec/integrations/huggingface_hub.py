"""The Hugging Face Hub: what it would answer to a push, and how a dry run downloads."""

from __future__ import annotations

import json
import re
import sys
from types import ModuleType

from shapespec.integrations._hub_weights import HubWeights
from shapespec.run.isolation.network.messages import Request
from shapespec.run.kernel.session import Session

_COMMIT = "0" * 40
_OF_A_REPOSITORY = re.compile(r"/api/(?:models|datasets|spaces)/(.+?)/(preupload|commit)/.+")


def install(session: Session) -> None:
    def switch_off(constants: ModuleType) -> None:
        """These download from Rust, which reaches nothing once the job has a model."""
        for name, value in (("HF_HUB_DISABLE_XET", True), ("HF_HUB_ENABLE_HF_TRANSFER", False)):
            if hasattr(constants, name):
                session.patches.set(constants, name, value)

    session.patches.when_imported("huggingface_hub.constants", switch_off)
    session.extension(HubWeights)


def answer_to(request: Request, body: bytes) -> object:
    """Its client reads these answers. Every file is said to be large, and on the Hub already."""
    if (constants := sys.modules.get("huggingface_hub.constants")) is None:
        return None
    if (path := request.path) == "/api/repos/create":
        given = json.loads(body)
        folder = constants.REPO_TYPES_URL_PREFIXES.get(given.get("type"), "")
        owner = given.get("organization") or "dry-run"
        return {"url": f"{constants.ENDPOINT}/{folder}{owner}/{given['name']}"}
    if path == "/api/validate-yaml" or path.endswith(".git/info/lfs/objects/batch"):
        return {"objects": []}
    if (found := _OF_A_REPOSITORY.fullmatch(path)) is None:
        return None
    if found[2] == "commit":
        url = f"{constants.ENDPOINT}/{found[1]}"
        return {
            "commitUrl": f"{url}/commit/{_COMMIT}",
            "commitOid": _COMMIT,
            "pullRequestUrl": f"{url}/discussions/1",
        }
    facts = {"uploadMode": "lfs", "shouldIgnore": False}
    return {"files": [{"path": each["path"], **facts} for each in json.loads(body)["files"]]}
