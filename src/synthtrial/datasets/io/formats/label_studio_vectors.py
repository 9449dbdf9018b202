"""Samples Label Studio's vector shapes, which are paths of straight and cubic Bézier segments."""

from typing import Any

Vertex = dict[str, Any]
STEPS_PER_CURVE = 32
DEFAULT_CONTROL_FRACTION = 0.3  # of the segment: the editor's control point for a vertex that has none


def flatten_path(vertices: list[Vertex], is_closed: bool) -> list[float]:
    """Returns x, y, x, y, ... along the path through `vertices`, and back to the first if `is_closed`."""
    vertices_by_id = {vertex["id"]: vertex for vertex in vertices if vertex.get("id") is not None}
    points = []
    for vertex in vertices:
        previous = vertices_by_id.get(vertex.get("prevPointId"))
        if previous:
            points += _sample_curve(previous, vertex)
        points.append(_get_point(vertex))
    if is_closed and vertices:
        points += _sample_curve(vertices[-1], vertices[0])
    return [value for point in points for value in (point.real, point.imag)]


def _get_point(vertex: Vertex) -> complex:
    return complex(vertex["x"], vertex["y"])


def _sample_curve(start: Vertex, end: Vertex) -> list[complex]:
    """Returns the points strictly between `start` and `end`, or none if the segment is straight."""
    outgoing = start.get("isBezier") and start.get("controlPoint2")
    incoming = end.get("isBezier") and end.get("controlPoint1")
    if not outgoing and not incoming:
        return []
    first = _get_point(start)
    last = _get_point(end)
    second = _get_point(outgoing) if outgoing else first + DEFAULT_CONTROL_FRACTION * (last - first)
    third = _get_point(incoming) if incoming else last + DEFAULT_CONTROL_FRACTION * (first - last)
    parameters = [step / STEPS_PER_CURVE for step in range(1, STEPS_PER_CURVE)]
    return [
        (1 - t) ** 3 * first + 3 * (1 - t) ** 2 * t * second + 3 * (1 - t) * t**2 * third + t**3 * last
        for t in parameters
    ]
