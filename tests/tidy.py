"""Runs clang-tidy once on each of the project's sources: python tests/tidy.py BUILD_FOLDER [FILE ...]."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def sources(file):
    """A unity file's parts, since the analyzer skips what is included. Each binding would take too long."""
    if "/Unity/" not in file or "/_core.dir/" in file:
        return [file]
    return re.findall(r'#include "(.+)"', Path(file).read_text())


def commands(build):
    """One for each file. The vector loops are built for several instruction sets, and checked for AVX2."""
    chosen = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if "cmake_pch" in entry["file"] or "_deps" in entry["file"]:
            continue
        # clang-tidy cannot read GCC's precompiled headers.
        entry["command"] = re.sub(r"-Winvalid-pch|-include \S*cmake_pch\S*", "", entry["command"])
        for file in sources(entry["file"]):
            if file not in chosen or "SARDONYX_BUILD_AVX2" in entry["command"]:
                chosen[file] = entry | {
                    "file": file,
                    "command": entry["command"].replace(entry["file"], file),
                }
    return chosen


def main():
    chosen = commands(Path(sys.argv[1]))
    files = [str(Path(name).resolve()) for name in sys.argv[2:]] or list(chosen)
    configuration = Path(__file__).parent.parent / ".clang-tidy"
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(folder, "compile_commands.json").write_text(json.dumps(list(chosen.values())))

        def tidy(file):
            command = ["clang-tidy", "--quiet", f"--config-file={configuration}", "-p", folder, file]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                print(result.stdout or result.stderr, flush=True)
            return result.returncode != 0

        failures = sum(pool.map(tidy, files))
    print(f"clang-tidy: {len(files)} files, {failures} with findings")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
