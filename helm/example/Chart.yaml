apiVersion: v2
name: agent
description: An agent's chart that gets unbroken as a sidecar.
version: 0.1.0
dependencies:
  - {name: unbroken, version: ">=0.1.0", repository: "file://../unbroken"}
