"""AWS's client, on which boto3 and s3fs stand. It reads S3's answer to an upload as XML."""

from __future__ import annotations

from shapespec.run.isolation.network.messages import Request


def answer_to(request: Request, body: bytes) -> bytes | None:
    if "/s3/aws4_request" not in request.headers.get("authorization", ""):
        return None
    return b"<Result><UploadId>held-back</UploadId></Result>" * (request.method != "DELETE")
