"""One run: `python -m bench.compare.ppo.run MODULE SETTINGS`. Its last line is the result."""

import json
import sys
from importlib import import_module
from time import perf_counter

if __name__ == "__main__":
    module, settings = import_module(sys.argv[1]), json.loads(sys.argv[2])
    start = perf_counter()
    result = module.train(module.Settings(**settings))
    print(json.dumps([perf_counter() - start, result.steps, result.mean_return]))
