"""A headless Chromium that opens local files. It is driven through pipes, by the DevTools protocol."""

import base64
import io
import itertools
import json
import os
import select
import shutil
import subprocess
from contextlib import contextmanager

import numpy as np
from PIL import Image

PROGRAM = next(filter(None, map(shutil.which, ["chromium-headless-shell", "chromium", "google-chrome"])), None)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
--disable-component-update --no-proxy-server --hide-scrollbars --remote-debugging-pipe"""
HEIGHT = 900
PATIENCE = 120  # seconds


class Tab:
    def __init__(self, process):
        self._process, self._numbers, self._unread, self._session = process, itertools.count(1), b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Page.enable")

    def call(self, method, until=None, **params):
        """The answer to a command, once it and any event `until` have come."""
        number = next(self._numbers)
        os.write(
            self._process.stdin.fileno(),
            json.dumps({"id": number, "method": method, "params": params, **self._session}).encode() + b"\0",
        )
        answer = None
        while answer is None or until:
            message = self._read()
            answer = message if message.get("id") == number else answer
            until = None if message.get("method") == until else until
        assert "error" not in answer, answer
        return answer["result"]

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "The browser does not answer."
            piece = os.read(self._process.stdout.fileno(), 1 << 20)
            assert piece, "The browser has ended."
            self._unread += piece
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, path, width, theme):
        """The theme is "light", "dark", or "forced", in which the browser darkens whatever it may."""
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=HEIGHT, deviceScaleFactor=1, mobile=False)
        scheme = {"name": "prefers-color-scheme", "value": "dark" if theme == "dark" else "light"}
        self.call("Emulation.setEmulatedMedia", features=[scheme])
        self.call("Page.navigate", "Page.loadEventFired", url=path.resolve().as_uri())
        self.call("Emulation.setAutoDarkModeOverride", **({"enabled": True} if theme == "forced" else {}))
        self.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def picture(self, selector):
        """The pixels of an element, as far as it fits in the window."""
        element = f"document.querySelector({selector!r})"
        box = self.evaluate(f"{element}.scrollIntoView(); {element}.getBoundingClientRect().toJSON()")
        clip = {"x": box["x"], "y": box["y"] + self.evaluate("scrollY"), "width": box["width"], "scale": 1}
        shot = self.call("Page.captureScreenshot", clip=clip | {"height": min(box["height"], HEIGHT)})
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(shot["data"]))).convert("RGB"))


@contextmanager
def browser(profile):
    """One tab. Chromium reads its commands from descriptor 3, answers on 4, and ends when they close."""
    flags = [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", PROGRAM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
