"""A real process, while its files change under it."""

from signal import SIGHUP

import pytest

from tests.support.rig import ANSWER, CALL
from unbroken.faults.provider import Act


async def reloaded(proxy, times=1, result="applied"):
    await proxy.reaches(times, "unbroken_config_reloads_total", result=result)


def project(folder, version, text):
    """Update a ConfigMap's volume as the kubelet does: new folder, then one rename of `..data`."""
    (folder / version).mkdir()
    (folder / version / "unbroken.yaml").write_text(text)
    (folder / "..data_tmp").symlink_to(version)
    (folder / "..data_tmp").rename(folder / "..data")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "unbroken.yaml"


async def test_a_changed_file_applies_to_new_requests_and_leaves_running_ones(launch, pausing, provide, file):
    other, other_url = await provide(Act(CALL))
    file.write_text(f"routes: {{main: '{pausing.url}'}}")
    proxy = await launch("--config", file)
    stream = pausing.begin(lambda api, **fields: proxy.ask(api, route="/main", **fields), then="cut")
    await pausing.has_paused(1)

    file.write_text(f"routes: {{main: '{other_url}'}}")
    await reloaded(proxy)
    assert (await proxy.ask(route="/main")).says(CALL)
    pausing.resume()
    assert (await stream).says(ANSWER), "even its retry keeps the old upstream"
    assert len(other.received) == 1


async def test_a_configmaps_symlink_swap_is_noticed(launch, pausing, file, tmp_path):
    project(tmp_path, "..1", f"routes: {{old: '{pausing.url}'}}")
    file.symlink_to("..data/unbroken.yaml")
    proxy = await launch("--config", file)
    project(tmp_path, "..2", f"routes: {{new: '{pausing.url}'}}")
    await reloaded(proxy)
    assert (await proxy.ask(route="/new")).says(ANSWER)
    assert (await proxy.ask(route="/old")).status == 404


async def test_sighup_reloads_though_no_file_changed(launch, pausing):
    proxy = await launch("--upstream", pausing.url)
    stream = pausing.begin(proxy.ask)
    await pausing.has_paused(1)
    proxy.process.send_signal(SIGHUP)
    await reloaded(proxy)
    pausing.resume()
    assert (await stream).says(ANSWER)


async def test_a_bad_or_missing_file_is_refused_until_it_is_mended(launch, pausing, file):
    file.write_text(f"routes: {{old: '{pausing.url}'}}")
    proxy = await launch("--config", file)

    file.write_text(f"routes: {{new: '{pausing.url}'}}\ndefaults: {{hodl: all}}")
    await reloaded(proxy, result="refused")
    assert f"{file}:2: defaults.hodl" in proxy.log
    file.unlink()
    await reloaded(proxy, 2, result="refused")
    assert (await proxy.ask(route="/old")).says(ANSWER)
    assert await proxy.probe("/readyz") == 200

    file.write_text(f"routes: {{new: '{pausing.url}'}}")
    await reloaded(proxy)
    assert (await proxy.ask(route="/new")).says(ANSWER)


async def test_a_rotated_key_file_is_used_without_a_restart(launch, provide, file, tmp_path):
    provider, url = await provide(Act(ANSWER))
    (tmp_path / "key").write_text("fake-key-one\n")
    file.write_text(f"routes: {{main: {{upstreams: [{{url: '{url}', api_key_file: key}}]}}}}")
    proxy = await launch("--config", file)
    await proxy.ask(route="/main")
    (tmp_path / "key").write_text("fake-key-two\n")
    await reloaded(proxy)
    await proxy.ask(route="/main")
    sent = [request.headers["Authorization"] for request in provider.received]
    assert sent == ["Bearer fake-key-one", "Bearer fake-key-two"]
    assert "fake-key" not in proxy.log


async def test_a_refused_file_is_applied_once_its_key_file_appears(launch, pausing, file, tmp_path):
    file.write_text(f"routes: {{old: '{pausing.url}'}}")
    proxy = await launch("--config", file)
    file.write_text(f"routes: {{new: {{upstreams: [{{url: '{pausing.url}', api_key_file: key}}]}}}}")
    await reloaded(proxy, result="refused")
    (tmp_path / "key").write_text("fake")
    await reloaded(proxy)
    assert (await proxy.ask(route="/new")).says(ANSWER)
