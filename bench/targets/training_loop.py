"""A plain training loop, which prints its samples a second: `python training_loop.py STORE KEYWORDS SECONDS`.

It shares no timing code with formatbench. It uses PyTorch's loader if PyTorch is installed.
"""

import importlib.util
import json
import sys
import time

if importlib.util.find_spec("torch"):
    from formatbench.torch import Loader
else:
    from formatbench import Loader

loader = Loader(sys.argv[1], **json.loads(sys.argv[2]))
for _ in loader:
    pass
samples, start = 0, time.perf_counter()
while time.perf_counter() - start < float(sys.argv[3]):
    for batch in loader:
        samples += len(batch["image"])
print(samples / (time.perf_counter() - start))
