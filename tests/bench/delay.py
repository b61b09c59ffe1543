"""delay.py MILLISECONDS: puts that round trip between a lab's operator and its hosts, until its input ends.

It runs in the operator's namespace. netem is not in every kernel, and wirefilter handles each
1,500 bytes by itself, which would take the processors from what is being measured.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque

# From linux/if_tun.h.
TUNSETIFF: int = 0x400454CA
TUNSETOFFLOAD: int = 0x400454D0
TAP_WITH_OFFLOAD_HEADER: int = 0x0002 | 0x1000 | 0x4000
CHECKSUMS_AND_LARGE_SEGMENTS: int = 0x01 | 0x02

GATEWAY: str = "203.0.113.1/24"
GATEWAY_MAC: str = "02:00:00:00:00:01"
SPARE_MAC: str = "02:00:00:00:00:02"


def tap(name: str) -> int:
    device: int = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(device, TUNSETOFFLOAD, CHECKSUMS_AND_LARGE_SEGMENTS)
    return device


def ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def carry(near: int, far: int, seconds: float) -> None:
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait: float | None = max(0.0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        for source in select.select([0, near, far], [], [], wait)[0]:
            if source == 0:
                return
            on_the_way.append((time.monotonic() + seconds, far if source == near else near, os.read(source, 70_000)))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            os.write(*on_the_way.popleft()[1:])


def main() -> None:
    near, far = tap("near"), tap("far")
    # The operator's end takes over the bridge's addresses, so that hosts' caches stay right.
    ip(
        f"address del {GATEWAY} dev public",
        f"link set public address {SPARE_MAC}",
        f"link set near address {GATEWAY_MAC} txqueuelen 10000 up",
        "link set far master public txqueuelen 10000 up",
        f"address add {GATEWAY} dev near",
    )
    # A late wake-up would count as delay.
    os.nice(-10)
    print("ready", flush=True)
    try:
        carry(near, far, float(sys.argv[1]) / 2000)
    finally:
        ip("link del near", "link del far", f"link set public address {GATEWAY_MAC}", f"address add {GATEWAY} dev public")


if __name__ == "__main__":
    main()
