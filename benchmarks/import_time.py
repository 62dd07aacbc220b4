"""Time `import gradops` on top of `import torch`, in fresh processes."""

import subprocess
import sys

SCRIPT = "import time, torch; start = time.perf_counter(); import gradops; print(time.perf_counter() - start)"

if __name__ == "__main__":
    seconds = [float(subprocess.check_output([sys.executable, "-c", SCRIPT])) for _ in range(5)]
    print(f"import gradops: {min(seconds):.3f} s, best of {len(seconds)}")
