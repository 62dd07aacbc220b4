"""Make again every table, plot and list that a script wrote into the docs. Run it while nothing else does.

In a page, what stands between `<!-- python SCRIPT ARGUMENTS -->` and `<!-- end -->` is that command's output.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"<!-- python ([^\n]*) -->\n.*?<!-- end -->", re.DOTALL)


def measured(command: str) -> str:
    print(f"python {command}", file=sys.stderr, flush=True)
    output = subprocess.run([sys.executable, *command.split()], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return f"<!-- python {command} -->\n\n`python {command}`:\n{output.stdout.strip()}\n\n<!-- end -->"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the commands that match this")
    pattern = parser.parse_args().pattern
    for page in sorted((ROOT / "docs").glob("*.md")):
        for block in BLOCK.finditer(page.read_text()):
            if re.search(pattern, block[1]):
                fresh = measured(block[1])
                page.write_text(page.read_text().replace(block[0], fresh))


if __name__ == "__main__":
    main()
