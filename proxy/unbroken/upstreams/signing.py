"""AWS Signature Version 4. A client's own signature covers the proxy's address, so it cannot pass through."""

from functools import cache

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session

from unbroken.upstreams.outbound import CredentialsError, Outbound

_CLIENTS_SIGNATURE = ("Authorization", "X-Amz-Date", "X-Amz-Security-Token", "X-Amz-Content-SHA256")
_MISSING = "no AWS credentials to sign with"
_OTHER_SERVICES = ("bedrock-mantle", "aws-external-anthropic")
_session = cache(Session)


def sign(outbound: Outbound, region: str) -> None:
    """Blocks while botocore fetches or refreshes credentials."""
    try:
        credentials = _session().get_credentials()
        frozen = credentials.get_frozen_credentials() if credentials else None
    except (BotoCoreError, ClientError) as error:
        raise CredentialsError(type(error).__name__, _MISSING) from None
    if frozen is None:
        raise CredentialsError("NoCredentialsError", _MISSING)

    for name in _CLIENTS_SIGNATURE:
        outbound.headers.popall(name, None)
    covered = {k: v for k, v in outbound.headers.items() if k.lower().startswith(("x-amz", "content-type"))}
    request = AWSRequest(outbound.method, str(outbound.url), covered, outbound.body)
    SigV4Auth(frozen, _service(outbound.url.host or ""), region).add_auth(request)
    for name in _CLIENTS_SIGNATURE:
        if name in request.headers:
            outbound.headers[name] = request.headers[name]


def _service(host: str) -> str:
    """A VPC endpoint's host has the service's name further in."""
    return next((service for service in _OTHER_SERVICES if service in host), "bedrock")
