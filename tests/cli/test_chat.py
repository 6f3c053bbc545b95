"""`tritwise chat` on a real model, through a real terminal."""

import re
import sys
import time

import pytest

from tests.runtime.published import SMOLLM, smollm_folder

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
STATS = re.compile(r"prompt: (\d+) tokens, (\d+) cached.*?reply: (\d+) tokens", re.DOTALL)


def test_ctrl_c_stops_the_reply_and_keeps_the_chat():
    import pexpect

    smollm_folder()
    arguments = ["-m", "tritwise.cli", "chat", SMOLLM, "--device", "cpu", "--temperature", "0", "--stats"]
    with pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=300) as chat:

        def say(text):
            chat.expect_exact("> ")
            chat.sendline(text)

        def counts():
            chat.expect(STATS)
            return tuple(map(int, chat.match.groups()))

        say("My cat is called Zorblax. \\")
        chat.sendline("Write a very long story about the sea.")
        chat.expect(r"(\w+[,.]? ){12}")  # longer than the echo, or a line about a compiled kernel
        chat.sendintr()
        chat.expect_exact("> ")
        assert len(chat.before.split()) < 50 and "Traceback" not in chat.before

        chat.send("never sent")
        chat.expect_exact("never sent")
        time.sleep(0.5)  # Python's readline misses a Ctrl-C that comes before it is waiting for the next key
        chat.sendintr()
        say("What is my cat called? Answer in one sentence.")
        prompt, cached, _ = counts()
        assert "Zorblax" in chat.before and prompt - cached < 25

        say("/undo")
        say("What is my cat called? Answer in one sentence.")
        assert counts()[0] == prompt

        say("/clear")
        say("Hi")
        assert counts()[0] < 35
        chat.expect_exact("> ")
        chat.sendeof()
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0
