"""Tunes the C library's allocator. The keeper imports this, so it stays light."""

REUSED_BYTES = 8 << 20


def reuse_large_blocks(size: int = REUSED_BYTES) -> None:
    """Makes glibc keep freed blocks of up to `size`. Other allocators are not affected.

    It otherwise returns each long buffer to the system, and the page faults of the next one cost a
    relay more than its copying does. Freeing one mapped block raises its thresholds to that size.
    """
    bytes(size)  # never touched, so it takes no memory
