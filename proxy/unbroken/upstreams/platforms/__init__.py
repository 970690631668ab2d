"""The same model on another cloud: each wraps the client's own API in an envelope. Free of I/O."""

from unbroken.config.model import Cloud
from unbroken.upstreams.platforms.azure import Azure
from unbroken.upstreams.platforms.base import Platform
from unbroken.upstreams.platforms.bedrock import Bedrock
from unbroken.upstreams.platforms.vertex import Vertex

PLATFORMS: dict[Cloud, Platform] = {Cloud.AZURE: Azure(), Cloud.BEDROCK: Bedrock(), Cloud.VERTEX: Vertex()}
