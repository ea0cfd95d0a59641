"Open pages in Chromium, each in a frame under its own policy, and ask what it made of them."

import html
import json
import os
import re
import shutil
import subprocess

import pytest


def inspected(folder, script, pages, widths=None):
    "The JSON that `script` leaves as the outer page's text. Frames have the names of `pages`, and a phone's width."
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    frames = (
        f'<iframe name="{name}" width="{(widths or {}).get(name, 340)}" srcdoc="{html.escape(page)}"></iframe>'
        for name, page in pages.items()
    )
    (folder / "all.html").write_text(f'<meta charset="utf-8">{script}{"".join(frames)}', encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *flags, "--dump-dom", (folder / "all.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=180).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
