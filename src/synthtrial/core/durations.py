"""Formats durations for messages."""

from synthtrial.core.errors import format_quantity


def format_duration(seconds: float) -> str:
    """Returns `seconds` in minutes, at least one, or in hours if that is more than 90 minutes."""
    if seconds > 90 * 60:
        return f"{seconds / 3600:.1f} hours"
    return format_quantity(max(round(seconds / 60), 1), "minute")
