"""Sizes and times as people read them."""


def size_text(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB" if power else f"{size:.0f} B"


def seconds_text(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
