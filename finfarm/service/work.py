"""The kinds of task, and the queues that they wait on."""

from finfarm.jobs.results import Device

TUNE, FIN = "tune", "fin"
COMPILE_QUEUE = "compile"
MAX_PRIORITY = 100


def queue_for(device: Device | None) -> str:
    """Work that needs no device goes to the compile workers."""
    return f"evaluate-{device.arch}-{device.num_cu}" if device else COMPILE_QUEUE
