"""Reads memory use, without importing either side."""


def resident_bytes(field: str = "VmRSS") -> int:
    """Returns this process's resident memory, or with ``VmHWM``, its peak."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))
