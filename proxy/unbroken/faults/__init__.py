"""A scripted provider and a fault injector, shared by the demo, the tests and the benchmarks."""
