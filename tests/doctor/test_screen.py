"""The screen is held to tmux, on random output."""

import random
import subprocess
import time

from tests.support.programs import program
from unbroken.doctor.screen import Screen

ROWS, COLUMNS = 8, 20


def output(seed):
    chance = random.Random(seed)
    moves = [
        *["\r\n", "\r\n", "\r", "\x1bM", "\x1b[K", "\x1b[1K", "\x1b[2K", "\x1b[J", "\x1b[1;31m", "\x1b[>1u"],
        *["\x1b[{}A", "\x1b[{}B", "\x1b[{}C", "\x1b[{}D", "\x1b[{}G", "\x1b[{}d", "\x1b[{}X", "\x1b[{};3H"],
        *["\x1b[{}S", "\x1b[{}T", "\x1b[{}L", "\x1b[{}M", "\x1b]0;a title\x07", "\x1b(B", "\x1b7ab\x1b8"],
        "\x1b[2;6r\x1b[6;1H\nin\x1b[2;1H\x1bM\x1b[{}S\x1b[r",
        "\r" + "wrapped " * 3,
    ]
    steps = (chance.choice(moves).format(chance.randint(1, 4)) + f"é{n}\x1b[{n % 9}G" for n in range(40))
    return "".join(steps).encode()


def test_it_shows_what_tmux_shows(tmp_path):
    tmux = [program("tmux"), "-u", "-f", "/dev/null", "-S", tmp_path / "tmux"]
    try:
        for seed in range(15):
            screen, data = Screen(ROWS, COLUMNS), output(seed) + b"\x1b[8;1Hend"
            for byte in data:
                screen.feed(bytes([byte]))
            (tmp_path / "data").write_bytes(data)
            size, show = ["-x", str(COLUMNS), "-y", str(ROWS)], "stty raw; cat data; sleep 60"
            subprocess.run([*tmux, "new-session", "-d", "-s", f"s{seed}", *size, "-c", tmp_path, show])
            while b"end" not in (shown := subprocess.check_output([*tmux, "capturep", "-pt", f"s{seed}"])):
                time.sleep(0.01)
            assert ([""] * ROWS + screen.text.splitlines())[-ROWS:] == shown.decode().splitlines(), seed
    finally:
        subprocess.run([*tmux, "kill-server"])


def test_what_has_scrolled_off_counts_until_it_is_cleared():
    screen = Screen(2, 10)
    assert screen.feed(b"a\r\nb\r\nc\x1b[6n") == b"\x1b[2;2R"
    assert screen.text == "a\nb\nc"
    screen.feed(b"\x1b[?1049hx\r\n\n\n\x1b[?1049l\x1b[3J")
    assert screen.text == "b\nc"
