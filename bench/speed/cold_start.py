"""Run in a fresh process by `bench latency`: prints the seconds to a first verdict, and the peak memory in MiB."""

import json
import sys
import time


def main(launched: float, bundle: str, device: str, backend: str, precision: str, graphs: bool, batch: int) -> None:
    import numpy as np

    from bench.machine import proc_field
    from sdk import Guard

    guard = Guard.load(bundle, device, backend, precision, cuda_graphs=graphs)
    guard.check(np.zeros((batch, *guard.contract.shape), np.uint8), channels_last=False)
    peak = proc_field("self/status", "VmHWM")
    print(json.dumps([time.time() - launched, peak and int(peak.split()[0]) // 1024]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
