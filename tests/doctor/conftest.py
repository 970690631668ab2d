from tests.support.laptop import laptop  # noqa: F401
