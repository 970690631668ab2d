"""An upstream's `platform`, `models` and `sigv4`."""

import re
from importlib.util import find_spec

from msgspec.structs import replace
from yarl import URL

from unbroken.config import values
from unbroken.config.model import Cloud, Upstream
from unbroken.config.nodes import Node

_VERTEX_PLACE = re.compile(r"/projects/[^/]+/locations/[^/]+$")
_WAYS_IN = {Cloud.AZURE: "api_key", Cloud.BEDROCK: "'sigv4: true', or api_key"}


def read_models(section: Node) -> tuple[tuple[str, str], ...]:
    if section.is_value:
        section.fail("must map the clients' models to this upstream's, like {claude-*: NAME}; or use model")
    models = []
    for pattern, node in section.entries().items():
        name = node.read(values.word)
        if not re.fullmatch(r"[!-~]+", pattern) or pattern.count("*") > 1:
            node.fail("is not a model's name; it may hold one '*', and no spaces")
        if "*" in name and "*" not in pattern:
            node.fail(f"'*' in {name!r} stands for what '*' matched on the left, and there is none")
        models.append((pattern, name))
    if not models:
        section.fail("is empty, so no request would come here; add a model, or remove it")
    return tuple(models)


def on_platform(upstream: Upstream, keys: dict[str, Node], is_first: bool) -> Upstream:
    node = keys["platform"]
    cloud = node.read(values.one_of({cloud.value: cloud for cloud in Cloud}))
    upstream = replace(upstream, platform=cloud)
    if upstream.sigv4 and cloud is not Cloud.BEDROCK:
        keys["sigv4"].fail(f"is for AWS, not for {cloud}; remove it")
    if cloud is Cloud.VERTEX and not (_VERTEX_PLACE.search(upstream.base_path) or upstream.api_key):
        keys["url"].fail(
            "must end in the project and location, "
            "like https://aiplatform.googleapis.com/projects/PROJECT/locations/global"
        )
    in_headers = any(name.lower().endswith(("authorization", "api-key")) for name, _ in upstream.headers)
    if upstream.api_key or upstream.sigv4 or upstream.forward_credentials or in_headers:
        return upstream
    if cloud is Cloud.VERTEX:
        if not (find_spec("google") and find_spec("google.auth") and find_spec("requests")):
            node.fail("needs google-auth; install unbroken with its 'google' extra")
        return replace(upstream, google_auth=True)
    if not is_first:
        node.fail(f"has no credentials, and does not get the client's; add {_WAYS_IN[cloud]}")
    return upstream


def aws_region(text: str, url: URL) -> str | None:
    plain = text.strip().lower()
    if plain in values.OFF:
        return None
    region = re.search(
        r"\b[a-z]{2}(?:-[a-z]+)+-\d+\b", (url.host or "") if plain in ("true", "yes", "on") else plain
    )
    if region is None:
        raise ValueError("names no AWS region, and nor does the URL; write it like 'sigv4: us-east-1'")
    if find_spec("botocore") is None:
        raise ValueError("needs botocore; install unbroken with its 'aws' extra")
    return region.group()
