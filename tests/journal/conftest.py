from tests.support.stores import brisk_pace, place, redis  # noqa: F401
