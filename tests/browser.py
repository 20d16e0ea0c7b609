"""Opening a page in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

WIDTHS = (400, 1200, 1600)
_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
_FLAGS += " --disable-component-update --allow-file-access-from-files --enable-logging=stderr --dump-dom"
# The report allows no script, so a page around it looks inside, and gives it each width in turn.
_FRAME = """<!doctype html><script>
function cutOff(page) {
  const width = page.documentElement.clientWidth, found = [];
  for (const part of [page.documentElement, ...page.querySelectorAll('body *')]) {
    const box = part.getBoundingClientRect(), style = page.defaultView.getComputedStyle(part);
    if (!box.width && !box.height) continue;
    const isBlock = !part.closest('svg') && style.display != 'inline';
    const frame = part.tagName == 'text' && part.closest('figure').getBoundingClientRect();
    if (box.left < -1 || box.right > width + 1
        || isBlock && part.scrollWidth > part.clientWidth + 1
        || isBlock && style.overflowY != 'visible' && part.scrollHeight > part.clientHeight + 1
        || frame && (box.left < frame.left - 1 || box.right > frame.right + 1))
      found.push(`${part.tagName.toLowerCase()}: ${part.textContent.trim().slice(0, 40)}`);
  }
  return found;
}
function look(frame) {
  const page = frame.contentDocument, images = [...page.images], cut_off = {};
  page.querySelectorAll('details').forEach(folded => folded.open = true);
  for (const width of WIDTHS) {
    frame.width = width;
    frame.getBoundingClientRect();
    if (cutOff(page).length) cut_off[width] = cutOff(page).slice(-5);
  }
  document.title = JSON.stringify({
    images: images.length, broken_images: images.filter(image => !image.naturalWidth).length, cut_off,
    scripts: page.scripts.length,
    curves: [...page.querySelectorAll('polyline')].filter(line => line.getBoundingClientRect().width > 0).length,
  });
}
</script><iframe src="URL" height="900" onload="look(this)"></iframe>"""


def find_browser():
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    return browser or pytest.skip("needs Chromium or Chrome on the PATH")


def look_at(page, scratch):
    """Return what the browser's console said of a page, and what it drew.

    `cut_off` names, for each width that has any, the parts that leave the window, spill over or must be scrolled.
    """
    browser, frame = find_browser(), scratch / "frame.html"
    frame.write_text(_FRAME.replace("WIDTHS", str(list(WIDTHS))).replace("URL", page.as_uri()))
    command = [browser, *_FLAGS.split(), f"--user-data-dir={scratch / 'profile'}"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    seen = subprocess.run([*command, frame.as_uri()], capture_output=True, text=True, timeout=300, check=True)
    drawn = json.loads(html.unescape(re.search(r"<title>(.*)</title>", seen.stdout)[1]))
    return [line for line in seen.stderr.splitlines() if "CONSOLE" in line], drawn
