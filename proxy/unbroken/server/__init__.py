"""The aiohttp shell that carries out the core's decisions. Start reading at `proxy`, then `turn`."""
