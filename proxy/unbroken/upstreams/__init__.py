"""The provider's side: what is sent to an upstream, and each upstream's health."""
