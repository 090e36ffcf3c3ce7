"""The batches and images on which a dynamic norm kernel is most likely to go wrong."""

_EDGES = (
    (1, (1, 1, 1)),
    (3, (3, 5, 7)),  # planes that start anywhere in a vector
    (2, (1, 8, 16)),  # 256 pixels are whole steps of any block
    (1, (1, 1, 257)),
)


def edges(dims: int) -> list[tuple[int, tuple[int, ...]]]:
    return [(n, image[-dims:]) for n, image in _EDGES]
