"""The tuner's side of a child process, which may crash or hang."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import IO, Any

from kgraph.errors import ToolError

Message = dict[str, Any]
_START_SECONDS = 300


class Child:
    """Runs one trial at a time. Its process starts when it is needed, and again after it has died."""

    def __init__(self, device: str) -> None:
        self._device, self._closed = device, False
        self._process: subprocess.Popen[str] | None = None

    def hardware(self) -> Message:
        if self._closed:
            raise ToolError("tuning was stopped")
        if self._process is None or self._process.poll() is not None:
            self._start()
        return self._hardware

    def run(self, request: Message) -> Message:
        """Gives `seconds` or a `failure`. The request's `limits` are the seconds allowed in each state."""
        if (hardware := self.hardware()) != request["hardware"]:
            names = f"{request['hardware']['device']} and {hardware['device']}"
            raise ToolError(f"the workers have different hardware, {names}; tune each kind by itself")
        assert self._process and self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # the reply will say that it died
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply(request["limits"])

    def close(self) -> None:
        self._closed = True
        self._kill()

    def _start(self) -> None:
        self._kill()
        # It must import this very kgraph, and its siblings have the other cores.
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", self._device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            env=os.environ | settings,
            start_new_session=True,  # Ctrl-C is for the tuner, and is no candidate's crash
        )
        self._lines: queue.Queue[str] = queue.Queue()
        self._last_words: deque[str] = deque(maxlen=4)
        self._readers = [_forward(process.stdout, self._lines.put), _forward(process.stderr, self._last_words.append)]
        greeting = self._reply({"building": _START_SECONDS})
        if "failure" in greeting:
            self._kill()
            advice = ". With --device simulator, tuning needs no GPU" * (self._device == "gpu")
            raise ToolError(f"cannot run trials: {greeting['failure']}{advice}")
        self._hardware: Message = greeting["hardware"]

    def _reply(self, limits: dict[str, float]) -> Message:
        state = "building"
        while True:
            try:
                line = self._lines.get(timeout=limits.get(state))  # waiting for the device has no limit
            except queue.Empty:
                self._kill()
                return {"failure": f"it hung: still {state} after {limits[state]:.3g} s", "hung": True}
            if not line.endswith("\n"):
                status = self._kill()
                return {"failure": f"its process died with status {status}\n{''.join(self._last_words)}".strip()}
            message = json.loads(line)
            if message.get("restart"):
                self._kill()
            if "state" not in message:
                return message
            state = message["state"]

    def _kill(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        status = process.wait()
        for reader in getattr(self, "_readers", ()):
            reader.join(1)
        with contextlib.suppress(BrokenPipeError):
            assert process.stdin
            process.stdin.close()
        return status


def _forward(pipe: IO[str] | None, take: Callable[[str], None]) -> threading.Thread:
    """Hands over each line, and then an empty string."""

    def read() -> None:
        assert pipe
        with pipe:
            for line in pipe:
                take(line)
        take("")

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    return thread
