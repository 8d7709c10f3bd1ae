"""Runs clang-tidy on the project's sources: python tests/tidy.py BUILD_FOLDER [FILE ...]."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

USING = re.compile(r"^\s*using \w*(::\w+)+[;,]", re.MULTILINE)


def units(file, named):
    """What to check of a file that the build compiles. Parsing headers is most of the time, so a unity file
    is checked whole. Its parts are checked alone where they are named, or have a using-declaration: an
    unused one is found only in the main file."""
    parts = re.findall(r'#include "(.+)"', Path(file).read_text()) if "/Unity/" in file else []
    if named:
        return [name for name in [file, *parts] if name in named]
    return [file, *(part for part in parts if USING.search(Path(part).read_text()))]


def commands(build, named):
    """One for each file. The vector loops are built for several instruction sets, and checked for AVX2."""
    chosen = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if "cmake_pch" in entry["file"] or "_deps" in entry["file"]:
            continue
        # clang-tidy cannot read GCC's precompiled headers.
        entry["command"] = re.sub(r"-Winvalid-pch|-include \S*cmake_pch\S*", "", entry["command"])
        for file in units(entry["file"], named):
            if file not in chosen or "SARDONYX_BUILD_AVX2" in entry["command"]:
                chosen[file] = entry | {
                    "file": file,
                    "command": entry["command"].replace(entry["file"], file),
                }
    return chosen


def main():
    named = [str(Path(name).resolve()) for name in sys.argv[2:]]
    chosen = commands(Path(sys.argv[1]), named)
    files = named or list(chosen)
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
