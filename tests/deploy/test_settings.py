"""What a container has in place of flags: variables, key files and the second listener."""

from tests.deploy.instance import ask
from tests.support.rig import ANSWER, again, stream_of
from unbroken.faults.provider import Act, Fault


async def test_variables_and_key_files_configure_it(launch, provide, tmp_path):
    provider, url = await provide(Act(ANSWER, Fault("reset", "text")), Act(again(ANSWER)))
    (tmp_path / "key").write_text("fake-key\n")
    (tmp_path / "token").write_text("fake-token\n")
    proxy = await launch(
        UNBROKEN_UPSTREAM=url,
        UNBROKEN_HOLD="all",
        UNBROKEN_API_KEY_FILE=str(tmp_path / "key"),
        UNBROKEN_ACCESS_TOKEN_FILE=str(tmp_path / "token"),
    )
    assert (await proxy.ask()).status == 401
    result = await proxy.ask(headers={"Authorization": "Bearer fake-token"})
    assert result.body == stream_of("chat", again(ANSWER)), "only hold: all recovers a cut in text like this"
    assert [request.headers["Authorization"] for request in provider.received] == ["Bearer fake-key"] * 2


async def test_a_flag_wins_over_a_variable_which_wins_over_the_file(launch, pausing, tmp_path):
    file = tmp_path / "unbroken.yaml"
    file.write_text(
        f"allowed_hosts: [from-file]\ndefaults: {{hold: none}}\nroutes: {{main: '{pausing.url}'}}"
    )
    proxy = await launch(
        "--hold",
        "all",
        UNBROKEN_CONFIG=str(file),
        UNBROKEN_HOLD="text",
        UNBROKEN_ALLOWED_HOSTS="from-variable",
    )
    assert (await proxy.ask(headers={"Host": "from-variable"}, route="/main")).says(ANSWER)
    assert (await proxy.ask(headers={"Host": "from-file"}, route="/main")).status == 403
    assert next(line["hold"] for line in proxy.log_lines if line.get("outcome") == "ok") == "all"


async def test_the_second_listener_serves_probes_and_metrics_and_nothing_else(launch, provide, session):
    provider, url = await provide(Act(ANSWER))
    proxy = await launch("--upstream", url, UNBROKEN_ACCESS_TOKEN="fake-token")
    for path in ("/healthz", "/readyz", "/metrics"):
        async with session.get(proxy.admin_url + path, headers={"Host": "any.name"}) as response:
            assert response.status == 200
    assert await proxy.probe("/_unbroken/") == 404
    assert (await ask(session, proxy.admin_url, headers={"Unbroken-Token": "fake-token"})).status == 404
    assert provider.received == []
