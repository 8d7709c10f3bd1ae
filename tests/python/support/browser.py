"""Opens a report in Chromium, and runs a script against it."""

import html
import json
import re
import shutil
import subprocess

import pytest

needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# The report's own policy forbids any other script, so it is driven from a frame around it.
_DRIVER = """<iframe src="{page}" width="1200" height="800"></iframe><pre></pre><script>
window.onload = () => {{
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const type = (id, value) => {{
    page.getElementById(id).value = value;
    page.getElementById(id).dispatchEvent(new Event("input", {{ bubbles: true }}));
  }};
  const seen = {{}};
  try {{ {script} }} catch (error) {{ seen.error = String(error); }}
  document.querySelector("pre").textContent = JSON.stringify(seen);
}};
</script>"""


def drive(page, script):
    """What the script leaves in `seen`. It has `page`, `all(selector)` and `type(id, value)`."""
    (driver := page.with_name("driver.html")).write_text(_DRIVER.format(page=page.name, script=script))
    options = ["--headless", "--no-sandbox", "--allow-file-access-from-files", *_OFFLINE, "--dump-dom"]
    command = ["chromium", *options, f"--user-data-dir={page.with_name('profile')}", driver.as_uri()]
    dom = subprocess.check_output(command, text=True, timeout=120)
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
