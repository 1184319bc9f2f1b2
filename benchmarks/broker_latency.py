"""Seconds from the storing of a simulated supernova's candidate to its arrival on a filter's Kafka topic.

    python -m benchmarks.broker_latency [--frames 3] [--ccds 2]

The scheduler, the broker, the database and librdkafka's mock cluster all run on this machine. CCDs are full-size.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from tests.broker.night import supernovae_on_kafka


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=3)
    parser.add_argument("--ccds", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = supernovae_on_kafka(Path(folder) / "site", "--frames", args.frames, "--ccds", args.ccds)
    seconds = [delay for _, delay in found]
    print(f"{len(seconds)} alerts of supernovae: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
