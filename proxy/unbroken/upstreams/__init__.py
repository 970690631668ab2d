"""The provider's side: what is sent to an upstream, the HTTP client, and each upstream's health."""
