"""Starting another program behind the proxy: where its requests go, and its life as our child."""
