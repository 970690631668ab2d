from tests.support.instances import launch, pausing, provide, session, stack  # noqa: F401
