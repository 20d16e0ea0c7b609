"""Opening a page in a real browser."""

import os
import re
import shutil
import subprocess

import pytest

_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
_FLAGS += " --disable-component-update --allow-file-access-from-files --enable-logging=stderr --dump-dom"
# The report allows no script, so a page around it looks inside.
_FRAME = """<!doctype html><iframe src="{url}" width="1200" height="900" onload="
  const page = this.contentDocument, images = [...page.images];
  document.title = JSON.stringify([
    images.length, images.filter(image => !image.naturalWidth).length, page.scripts.length,
    [...page.querySelectorAll('polyline')].filter(line => line.getBoundingClientRect().width > 0).length,
    page.documentElement.scrollWidth - page.documentElement.clientWidth,
  ]);
"></iframe>"""


def find_browser():
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    return browser or pytest.skip("needs Chromium or Chrome on the PATH")


def look_at(page, scratch):
    """Return what the browser's console said of a page, and counts of what it drew."""
    browser = find_browser()
    (frame := scratch / "frame.html").write_text(_FRAME.format(url=page.as_uri()))
    command = [browser, *_FLAGS.split(), f"--user-data-dir={scratch / 'profile'}"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    seen = subprocess.run([*command, frame.as_uri()], capture_output=True, text=True, timeout=300, check=True)
    counts = map(int, re.search(r"<title>\[(.*)\]</title>", seen.stdout)[1].split(","))
    names = ("images", "broken_images", "scripts", "curves", "overflow")
    return [line for line in seen.stderr.splitlines() if "CONSOLE" in line], dict(zip(names, counts, strict=True))
