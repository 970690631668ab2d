"""`unbroken run` as a user meets it. Real agents go through it in test_agents.py."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from tests.support.island import island  # noqa: F401
from tests.support.programs import ROOT, UNBROKEN, process, program
from tests.support.rig import ANSWER, again
from tests.support.terminals import terminal
from unbroken.agents import AGENTS
from unbroken.cli import main
from unbroken.faults.provider import Act, Fault, Provider
from unbroken.faults.scripts import APIS
from unbroken.faults.serving import serving
from unbroken.launch.base_urls import VARIABLES

RUN = [*UNBROKEN, "run"]
NO_REQUEST = "unbroken: no request came through the proxy, so nothing was protected\n"
ASK = """
import http.client, os, sys, urllib.request
variable, path, body = sys.argv[1:]
try:
    print(urllib.request.urlopen(os.environ[variable] + path, body.encode()).read().decode())
except (http.client.IncompleteRead, ConnectionResetError):
    sys.exit(3)
"""
UNINSTALL = """
import http.client, os, sys
proxy = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
proxy.request("GET", "/healthz")
proxy.getresponse()  # so the proxy has started
os.unlink(sys.argv[1])
sys.exit(7)
"""
# Tells each signal as it comes, and ends at SIGUSR1.
LISTEN = """
import signal, sys
wanted = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGUSR1:
    print(number.name, flush=True)
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def loopback_base_urls(isolated_environment, monkeypatch):
    """With these set, `unbroken run` has no route to a real provider."""
    for variable in VARIABLES:
        monkeypatch.setenv(variable, "http://127.0.0.1:9")


def python(script, *arguments):
    return ["--", sys.executable, "-c", script, *arguments]


def run(*words, **options):
    return subprocess.run([*RUN, *words], capture_output=True, text=True, timeout=60, **options)


async def ask(monkeypatch, *acts, flags=(), variable="OPENAI_BASE_URL", api="chat"):
    provider = Provider.playing(*acts)
    async with serving(provider.handle) as url:
        monkeypatch.setenv(variable, f"{url}/gateway/")
        words = python(ASK, variable, APIS[api].path, json.dumps(APIS[api].request))
        done = await asyncio.to_thread(run, *flags, *words)
    done.stderr = done.stderr.replace(url.removeprefix("http://"), "HOST")
    return provider, done


@pytest.mark.parametrize(
    ("variable", "api"),
    [
        ("ANTHROPIC_BASE_URL", "anthropic"),
        ("OPENAI_BASE_URL", "chat"),
        ("GOOGLE_GEMINI_BASE_URL", "gemini"),
        ("CODE_ASSIST_ENDPOINT", "gemini-code-assist"),
    ],
)
async def test_a_base_url_that_is_set_becomes_the_upstream_and_a_cut_is_recovered(monkeypatch, variable, api):
    acts = Act(ANSWER, Fault("reset", "thinking")), Act(again(ANSWER))
    provider, done = await ask(monkeypatch, *acts, variable=variable, api=api)
    assert [request.target for request in provider.received] == ["/gateway" + APIS[api].path] * 2
    assert (done.returncode, "forty-two" in done.stdout) == (0, True)
    assert done.stderr == "unbroken: recovered 1 of 1 request (HOST broke off while thinking)\n"


async def test_the_closing_line_of_a_healthy_run(monkeypatch):
    _, done = await ask(monkeypatch, Act(ANSWER))
    assert done.stderr == "unbroken: 1 request, nothing to recover\n"


async def test_a_failure_is_in_the_closing_line_and_logs_nothing(monkeypatch):
    _, done = await ask(monkeypatch, Act(ANSWER, Fault("reset", "text")))
    assert (done.returncode, done.stdout) == (3, "")
    assert done.stderr == (
        "unbroken: recovered 0 of 1 request; 1 could not be recovered "
        "(HOST broke off in mid-answer 5 times); a higher retry.regenerations might have saved 1\n"
    )


async def test_a_journal_that_fails_is_in_the_closing_line(monkeypatch, tmp_path):
    (path := tmp_path / "notes.txt").write_text("not a database" * 100)
    _, done = await ask(monkeypatch, Act(ANSWER), flags=["--journal", str(path)])
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    assert done.stderr.startswith("unbroken: 1 request, nothing to recover; the journal failed: ")
    assert "not a journal" in done.stderr


def test_what_the_proxy_itself_rejected_is_in_the_closing_line():
    send = "import os, urllib.request as u; u.urlopen(os.environ['OPENAI_BASE_URL'] + '/../models')"
    done = run(*python(send))
    assert done.stderr.endswith("1 request, nothing to recover; the proxy rejected 1 (bad_request)\n")


async def test_hold_applies(monkeypatch):
    acts = Act(ANSWER, Fault("reset", "text")), Act(again(ANSWER))
    _, done = await ask(monkeypatch, *acts, flags=["--hold", "all"])
    assert done.stderr == "unbroken: recovered 1 of 1 request (HOST broke off in mid-answer)\n"


async def test_seal_applies(monkeypatch):
    acts = Act(ANSWER, Fault("reset", "thinking")), Act(again(ANSWER))
    _, done = await ask(monkeypatch, *acts, flags=["--seal", "message"])
    assert '"finish_reason":"interrupted"' in done.stdout


def test_the_closing_line_and_show_give_the_same_advice(monkeypatch):
    _, done = asyncio.run(ask(monkeypatch, Act(status=429, headers={"Retry-After": "720"})))
    [record] = map(json.loads, CliRunner().invoke(main, ["log", "--json"]).stdout.splitlines())
    assert "1 could not be recovered (HOST was limiting your requests for " in done.stderr
    assert done.stderr.endswith("); --wait 15m might have saved 1\n")
    shown = CliRunner().invoke(main, ["show", record["id"]]).stdout
    assert "\nadvice     --wait 15m might have saved this turn. " in shown


def test_a_command_that_leaves_during_an_outage_is_told_of_it():
    send = """
import contextlib, os, urllib.error, urllib.parse, urllib.request
url = os.environ["OPENAI_BASE_URL"]
with contextlib.suppress(urllib.error.HTTPError):  # wait for the proxy, which starts beside the command
    urllib.request.urlopen(urllib.parse.urljoin(url, "/healthz"))
urllib.request.urlopen(url + "/batches/1", timeout=3)
"""
    said = run(*python(send)).stderr
    assert "; the command stopped waiting for 1 (127.0.0.1:9 was unreachable for " in said


async def test_the_files_chain_and_journal_are_used_and_its_listeners_are_not(monkeypatch, tmp_path):
    spare = Provider.playing(Act(ANSWER))
    async with serving(spare.handle) as url:
        (file := tmp_path / "unbroken.yaml").write_text(f"""
            listen: {url}  # in use, as by `unbroken serve` with the same file
            admin_listen: {url}
            access_token: for-the-clients-of-serve
            journal: turns.sqlite3
            defaults: {{retry: {{backoff: 1ms}}}}
            routes:
              chain:
                upstreams: [http://127.0.0.1:9, {{url: "{url}", model: spare}}]
        """)
        monkeypatch.setenv("UNBROKEN_CONFIG", str(file))
        words = python(ASK, "OPENAI_BASE_URL", APIS["chat"].path, json.dumps(APIS["chat"].request))
        done = await asyncio.to_thread(run, *words)
    assert ([request.json["model"] for request in spare.received], done.returncode) == (["spare"], 0)
    assert (tmp_path / "turns.sqlite3").exists()


def test_a_route_with_a_key_of_its_own_stays_behind_the_token(tmp_path):
    (file := tmp_path / "keyed.yaml").write_text(
        "access_token: fake-token\nroutes: {a: {upstreams: [{url: 'http://127.0.0.1:9', api_key: fake}]}}"
    )
    done = run("--config", str(file), *python(ASK, "OPENAI_BASE_URL", "/chat/completions", "{}"))
    assert done.stderr.endswith("the proxy rejected 1 (access_token)\n")


async def test_another_user_who_finds_the_port_cannot_spend_the_files_key(tmp_path):
    guess = """
import os, sys, urllib.parse, urllib.request
for url in (own := os.environ["OPENAI_BASE_URL"]), urllib.parse.urljoin(own, "/a"):
    try:
        print(urllib.request.urlopen(url + "/chat/completions", sys.argv[1].encode()).status)
    except urllib.error.HTTPError as error:
        print(error.status)
"""
    async with serving(Provider.playing(Act(ANSWER)).handle) as url:
        (file := tmp_path / "keyed.yaml").write_text(
            f"routes: {{a: {{upstreams: [http://127.0.0.1:9, {{url: '{url}/v1', api_key: fake}}]}}}}"
        )
        words = python(guess, json.dumps(APIS["chat"].request))
        done = await asyncio.to_thread(run, "--config", str(file), *words)
    assert done.stdout == "200\n404\n"


def test_a_bad_file_is_named_before_the_command_starts(tmp_path):
    (file := tmp_path / "bad.yaml").write_text("defaults:\n  wait: 1h")
    done = run("--config", str(file), *python("print('started')"))
    assert (done.returncode, done.stdout) == (1, "")
    assert f"{file}:2: defaults.wait: unknown key; it belongs under 'retry'" in done.stderr


@pytest.mark.parametrize(
    ("flags", "text", "seen"),
    [
        ([], "drain: 1", "None"),
        (["--wait=2h"], "drain: 1", "7800000"),
        ([], "defaults: {retry: {wait: 1h}}", "4200000"),
    ],
)
def test_a_long_wait_raises_the_agents_time_outs(monkeypatch, tmp_path, flags, text, seen):
    monkeypatch.delenv("CLAUDE_STREAM_IDLE_TIMEOUT_MS", raising=False)
    (file := tmp_path / "unbroken.yaml").write_text(text)
    tell = python("import os; print(os.environ.get('CLAUDE_STREAM_IDLE_TIMEOUT_MS'))")
    assert run("--config", str(file), *flags, *tell).stdout == f"{seen}\n"


@pytest.mark.parametrize("journal", ["true", "false"])
async def test_the_journal_can_be_turned_off(monkeypatch, tmp_path, journal):
    await ask(monkeypatch, Act(ANSWER), flags=["--journal", journal])
    assert any(path.is_file() for path in (tmp_path / "state").rglob("*")) == (journal == "true")


@pytest.mark.parametrize("code", [0, 1, 42])
def test_the_exit_code_input_and_output_are_the_commands(code):
    done = run("--", "sh", "-c", f"cat; echo trouble >&2; exit {code}", input="typed\n")
    assert (done.returncode, done.stdout, done.stderr) == (code, "typed\n", "trouble\n" + NO_REQUEST)


def test_flags_after_the_command_are_its_own_without_a_double_dash():
    assert run("printf", "%s ", "--hold", "--help").stdout == "--hold --help "


@pytest.mark.parametrize(("name", "status"), [("INT", -2), ("TERM", -15), ("KILL", -9)])
def test_a_death_by_signal_is_passed_on(name, status):
    done = run("--", "sh", "-c", f"kill -{name} $$")
    assert (done.returncode, done.stderr) == (status, NO_REQUEST)


def test_it_inherits_open_files_limits_and_ignored_signals():
    probe = "sh -c 'cat <&3; ulimit -n; kill -HUP $$; echo alive'"
    script = f'ulimit -Sn 200; trap "" HUP; echo third | "$@" -- {probe} 3<&0'
    done = subprocess.run(["sh", "-c", script, "sh", *RUN], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["third", "200", "alive"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_sent_to_us_goes_to_the_command_which_decides(number):
    with process(*RUN, *python(LISTEN), stdout=subprocess.PIPE, text=True, start_new_session=True) as child:
        assert child.stdout.readline() == "ready\n"
        child.send_signal(number)
        assert child.stdout.readline() == f"{number.name}\n"
        child.send_signal(signal.SIGUSR1)
        assert child.wait(60) == 7


@pytest.mark.parametrize(("key", "name"), [("\x03", "SIGINT"), ("\x1c", "SIGQUIT")])
def test_a_key_signals_the_command_once_and_the_proxy_stays(key, name):
    with terminal(*RUN, *python(LISTEN)) as tty:
        tty.expect("ready")
        tty.type(key)
        tty.expect(name)
        tty.leader.send_signal(
            signal.SIGUSR1
        )  # we pass signals on in order, so a second one would come first
        tty.expect("no request")
        assert (tty.screen.count(name), tty.leader.wait(60)) == (1, 7)


def test_a_script_in_a_terminal_can_interrupt_it():
    with terminal(*RUN, *python(LISTEN)) as tty:
        tty.expect("ready")
        for _ in range(2):  # also after a key has signalled the whole group
            for interrupt in (lambda: tty.leader.send_signal(signal.SIGINT), lambda: tty.type("\x03")):
                tty.screen = ""
                interrupt()
                tty.expect("SIGINT")
                tty.leader.send_signal(signal.SIGTERM)
                tty.expect("SIGTERM")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_reaches_the_command_once(number):
    with process(*RUN, *python(LISTEN), stdout=subprocess.PIPE, text=True, start_new_session=True) as child:
        assert child.stdout.readline() == "ready\n"
        child.send_signal(signal.SIGHUP)
        assert child.stdout.readline() == "SIGHUP\n"
        child.send_signal(signal.SIGSTOP)  # or the system could merge a second signal into the first
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        os.killpg(child.pid, number)
        assert child.stdout.readline() == f"{number.name}\n"
        child.send_signal(signal.SIGCONT)
        child.send_signal(signal.SIGHUP)
        assert child.stdout.readline() == "SIGHUP\n"
        child.send_signal(signal.SIGUSR1)
        assert (child.stdout.read(), child.wait(60)) == ("", 7)


@pytest.mark.parametrize("has_a_cat", [False, True])
def test_a_key_signals_it_once_whatever_is_on_the_path(has_a_cat, tmp_path):
    if has_a_cat:
        (tmp_path / "cat").write_text('#!/bin/sh\n: > "$0.ran"\n')
        (tmp_path / "cat").chmod(0o755)
    with terminal("env", f"PATH={tmp_path}", *RUN, *python(LISTEN)) as tty:
        tty.expect("ready")
        tty.type("\x03")
        tty.expect("SIGINT")
        tty.leader.send_signal(signal.SIGUSR1)
        tty.expect("no request")
        assert (tty.screen.count("SIGINT"), tty.leader.wait(60)) == (1, 7)
    assert not (tmp_path / "cat.ran").exists()


def test_the_commands_status_outlasts_our_own_files(tmp_path, monkeypatch):
    copy = shutil.copytree(ROOT / "proxy/unbroken", tmp_path / "unbroken")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run(*python(UNINSTALL, str(copy / "leftovers.py"))).returncode == 7


@pytest.mark.parametrize("closed", [0, 1, 2])
def test_a_standard_stream_may_be_closed(closed):
    script = f"\"$@\" -- sh -c '[ -e /dev/fd/{closed} ] || exit 5' {closed}>&-"
    done = subprocess.run(["sh", "-c", script, "sh", *RUN], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (5, "" if closed == 2 else NO_REQUEST)


@pytest.mark.parametrize("stop", ["key", "itself"])
def test_a_stopped_command_returns_the_terminal_to_the_shell_and_fg_resumes_it(stop, tmp_path):
    script = tmp_path / "job"
    script.write_text(
        f"echo ready; {'kill -STOP $$;' * (stop == 'itself')} read word; echo got-$word; exit 5"
    )
    shell = 'set -m; "$@"; echo back-in-the-shell; fg >/dev/null; echo status-$?'
    with terminal("bash", "-c", shell, "bash", *RUN, "--", "sh", script) as tty:
        tty.expect("ready")
        if stop == "key":
            tty.type("\x1a")
        tty.expect("back-in-the-shell")
        tty.type("more\n")
        tty.expect("status-5")
        assert "got-more" in tty.screen


@pytest.mark.skipif(sys.platform != "linux", reason="other systems name a process after its file")
def test_a_tab_keeps_the_commands_name():
    with terminal(*RUN, "sh", "-c", "trap 'echo heard' HUP; echo ready; read word; read word") as tty:
        tty.expect("ready")
        tty.leader.send_signal(signal.SIGHUP)
        tty.expect("heard")
        assert psutil.Process(tty.leader.pid).cmdline()[0] == "sh"


def test_a_notice_stays_out_of_a_full_screen_programs_picture(island):  # noqa: F811
    script = (
        "import sys, tty, urllib.request as u; tty.setraw(0)\n"
        "try: u.urlopen('https://llm.example.com')\n"
        "except OSError: sys.stdin.read(1); print('last picture')"
    )
    notice = "unbroken: llm.example.com is not protected; if it serves a model, pass --host llm.example.com"
    with island.listening(443) as host, terminal(*island.entered(*RUN, *python(script))) as tty:
        host.accept()[0].close()
        tty.expect(f"\x1b]9;{notice}")
        assert "\n" not in tty.screen
        tty.type("q")
        tty.expect("no request")
    assert notice in tty.screen.partition("last picture")[2]


def test_the_end_of_the_commands_output_is_seen_while_it_runs():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with process(*RUN, "sh", "-c", "echo all; exec >&-; read word", **pipes) as child:
        assert child.stdout.read() == b"all\n"
        child.communicate(b"\n")


def test_windows_serves_from_the_same_process():
    script = """
import sys, tempfile, pathlib
from unbroken.intercept.in_process import run_beside
from unbroken.launch.preparing import Options, Session, prepare
with tempfile.TemporaryDirectory() as folder:
    sys.exit(run_beside(*prepare(sys.argv[1:], Session(), Options(), pathlib.Path(folder))))
"""
    send = "import os, urllib.request as u; u.urlopen(os.environ['OPENAI_BASE_URL'] + '/../models')"
    done = subprocess.run(python(script, *python(send)[1:])[1:], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.endswith("the proxy rejected 1 (bad_request)\n")


def test_the_proxys_own_pages_need_the_password():
    script = """
        page=${OPENAI_BASE_URL%/*}/metrics login=${HTTPS_PROXY#http://}
        curl -so /dev/null -w '%{http_code} ' $page
        curl -so /dev/null -w '%{http_code}' -u ${login%@*} $page"""
    assert run("sh", "-c", script).stdout == "404 200"


def test_gemini_in_a_container_is_started_as_it_is(tmp_path):
    (gemini := tmp_path / "gemini").write_text('#!/bin/sh\necho "[$HTTPS_PROXY] $GOOGLE_GEMINI_BASE_URL"')
    gemini.chmod(0o755)
    done = run(gemini, "--sandbox")
    assert done.stdout == "[] http://127.0.0.1:9\n"
    assert done.stderr.startswith("unbroken: gemini runs unprotected: its sandbox cannot reach the proxy")


def test_a_missing_command():
    done = run("--", "no-such-agent")
    assert (done.returncode, done.stderr) == (127, "Error: no-such-agent: command not found\n")


def test_a_script_whose_interpreter_is_gone(tmp_path):
    (aider := tmp_path / "aider").write_text("#!/gone/python\n")
    aider.chmod(0o755)
    done = run("--", aider)
    assert done.stderr == f"Error: {aider}: the interpreter that it names is missing\n"
    assert done.returncode == 127


def test_a_file_that_cannot_be_run(tmp_path):
    (notes := tmp_path / "notes.txt").touch()
    done = run("--", notes)
    assert (done.returncode, done.stderr) == (126, f"Error: {notes}: cannot be run: Permission denied\n")


def test_no_command():
    done = run()
    assert (done.returncode, "Missing argument" in done.stderr) == (2, True)


def test_a_base_url_that_cannot_be_wrapped_stays_and_is_named_but_not_quoted(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", url := "http://me:hunter2@127.0.0.1:9")
    done = run("--", "printenv", "OPENAI_BASE_URL")
    assert done.stdout == f"{url}\n"
    assert "OPENAI_BASE_URL is not protected" in done.stderr
    assert "hunter2" not in done.stderr


def test_no_file_of_the_users_is_made_or_edited(tmp_path, monkeypatch):
    home = tmp_path / "home"
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/config.toml").write_text('openai_base_url = "http://127.0.0.1:9/v1"')
    (home / "codex").write_text('#!/bin/sh\necho "$@"')
    (home / "codex").chmod(0o755)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("CODEX_HOME", raising=False)

    def files():
        return {path: path.stat().st_mtime_ns for path in (home, *home.rglob("*"))}

    before = files()
    assert "openai_base_url=" in run("--", home / "codex", cwd=home).stdout
    assert files() == before


@pytest.mark.parametrize(
    ("name", "home"),
    [("script", None), ("claude", None), *((name, "shut") for name in ("script", *AGENTS))],
)
async def test_a_user_with_no_home_or_a_strangers_is_protected_too(tmp_path, name, home):
    work = tmp_path / "work"
    (work / "shut").mkdir(0, parents=True)
    ask = [sys.executable, "-c", ASK, "OPENAI_BASE_URL", APIS["chat"].path, json.dumps(APIS["chat"].request)]
    (work / name).write_text(f'#!/bin/sh\n[ "$1" = --help ] || exec {shlex.join(ask)}')
    (work / name).chmod(0o755)
    places = "HOME", "VIRTUAL_ENV"
    as_nobody = [program("unshare"), "--user", "--map-user=54321"]
    async with serving(Provider.playing(Act(ANSWER, Fault("reset", 1)), Act(ANSWER)).handle) as url:
        variables = {"OPENAI_BASE_URL": url} | (dict.fromkeys(places, str(work / home)) if home else {})
        done = await asyncio.to_thread(
            subprocess.run,
            [*as_nobody, *RUN, "--", f"./{name}"],
            env=variables | {"PYTHONPATH": str(ROOT / "proxy")},
            cwd=work,
            capture_output=True,
            text=True,
            timeout=60,
        )
    assert (done.returncode, "forty-two" in done.stdout) == (0, True), done.stderr
    assert "unbroken: recovered 1 of 1 request" in done.stderr
    assert {path.name for path in work.iterdir()} == {name, "shut"}


def test_a_container_whose_root_is_read_only_is_enough():
    script = """
    mount -t tmpfs none /dev/shm
    for folder in /tmp /var/tmp; do mount --rbind $folder $folder && mount -o remount,bind,ro $folder; done
    cd /tmp && exec "$@"
    """
    container = [program("unshare"), "--map-root-user", "--mount", "sh", "-ec", script, "sh"]
    variables = {"PATH": os.defpath, "HOME": "/tmp", "PYTHONPATH": str(ROOT / "proxy")}
    command = [*container, *RUN, "--", "printenv", "SSL_CERT_FILE"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert (done.stdout.startswith("/dev/shm/"), done.stderr) == (True, NO_REQUEST)
