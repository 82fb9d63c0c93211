"""Plays a user at an interactive bash. Usage: terminal.py WORD..., where the words start a sandbox's command."""

import os
import pty
import select
import shlex
import sys

EXEC = shlex.join(sys.argv[1:])
pid, terminal = pty.fork()
if pid == 0:
    os.execvpe(
        "bash", ["bash", "--norc", "--noediting"], os.environ | {"PS1": "host> "}
    )
seen = ""


def expect(text):
    global seen
    while text not in seen:
        assert select.select([terminal], [], [], 60)[0], f"no {text!r} in {seen!r}"
        seen += os.read(terminal, 4096).decode()
    seen = seen.split(text, 1)[1]


def send(keys, *texts):
    os.write(terminal, keys.encode())
    for text in texts:
        expect(text)


expect("host> ")
reader = """sh -c 'echo "re"ady; while read line; do echo "got $line"; done'"""
for command in [f"{EXEC} {reader}", f"{EXEC} {reader} | cat"]:
    send(f"{command}\n", "ready")
    send("one\n", "got one")
    send("\x1a", "Stopped", "host> ")
    send("fg\n", "done")
    send("two\n", "got two")
    send("\x03", "host> ")
    send("echo status $?\n", "status 130")

send(f"{EXEC} env PS1='in'side sh -i\n", "inside")
# The process that says "nap" also waits: a shell loses an interrupt that comes while it forks.
send(
    "test -t 0 && tty && stty -a >/dev/null && sh -c 'echo na\"\"p; read line'\n",
    "/dev/",
    "nap",
)
send("\x03", "inside")
send("exit 7\n", "host> ")
send("echo status $?\n", "status 7")

typing = """python3 -c 'import fcntl, termios; fcntl.ioctl(0, termios.TIOCSTI, b"#"); print("ty" "ped")'"""
send(f"{EXEC} {typing}\n", "PermissionError", "host> ")
send(f"{typing}\n", "typed")
