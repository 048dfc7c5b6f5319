"""Tells one set of weights in S3 from another, for a host that streams them from there."""

import json
from urllib.parse import urlsplit

from blake3 import blake3

from k3_plugin.errors import K3Error


def fingerprint_objects(url: str) -> str:
    """Hashes each shard's name, size and ETag, which S3 changes whenever the content changes.

    Sampling every tensor, as for a folder, would take half a million requests for K3.
    """
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    parts, remedy = urlsplit(url), "Serve the model from a folder, or unset K3_CACHE_DIR."
    if parts.scheme.lower() != "s3":
        raise K3Error(f"The tiered cache cannot fingerprint weights at {parts.scheme}://. {remedy}")
    prefix = f"{parts.path.strip('/')}/".lstrip("/")
    try:
        listing = Session().create_client("s3").get_paginator("list_objects_v2")
        shards = sorted(
            (entry["Key"].removeprefix(prefix), entry["Size"], entry["ETag"])
            for page in listing.paginate(Bucket=parts.netloc, Prefix=prefix)
            for entry in page.get("Contents", ())
            if entry["Key"].endswith(".safetensors")
        )
    except (BotoCoreError, ClientError) as error:
        raise K3Error(f"The tiered cache cannot list {url}: {error}. {remedy}") from None
    if not shards:
        raise K3Error(f"{url} holds no .safetensors file. {remedy}")
    return blake3(json.dumps(shards).encode(), derive_key_context="k3-cache 1 objects").hexdigest()
