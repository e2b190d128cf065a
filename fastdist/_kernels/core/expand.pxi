# From one value for each cell of a table to a network's inputs. Every operation is exactly rounded.

from libc.math cimport sqrt

cdef enum:
    PLAIN_NUMBER, CATEGORY, BINNED_NUMBER, BINNED_OR_MISSING  # as in _data/tables/encoding.py


cdef void expand_cell(
    floating z, cnp.npy_intp kind, cnp.npy_intp width, const floating* lows, const floating* slopes,
    const floating* centres, floating* inputs,
) noexcept nogil:
    """`inputs` are zero, and the other arrays have a value for each of them."""
    cdef cnp.npy_intp k, bins = width - 1 - (kind == BINNED_OR_MISSING)
    cdef floating part, zero = 0, one = 1
    cdef double wide = z
    if kind == PLAIN_NUMBER:
        inputs[0] = z
    elif kind == CATEGORY:
        if 0 <= z < width:  # a rare or an unseen one sets no input
            inputs[<cnp.npy_intp>z] = 1
    elif z > 2e30:  # missing
        if kind == BINNED_OR_MISSING:
            inputs[width - 1] = 1
    else:
        inputs[0] = <floating>(wide / sqrt(1 + wide * wide / 9)) - centres[0]  # within 3 of the median
        for k in range(1, 1 + bins):
            part = (z - lows[k]) * slopes[k]
            part = part if part > zero else zero
            inputs[k] = (part if part < one else one) - centres[k]


cdef void expand_rows(
    const floating* cells, cnp.npy_intp rows, cnp.npy_intp features, const cnp.npy_intp* kinds,
    const cnp.npy_intp* starts, const floating* bins, floating* inputs,
) noexcept nogil:
    cdef cnp.npy_intp row, f, at, width = starts[features]
    for row in range(rows):
        for f in range(features):
            at = starts[f]
            expand_cell(
                cells[row * features + f], kinds[f], starts[f + 1] - at, bins + at, bins + width + at,
                bins + 2 * width + at, inputs + row * width + at,
            )


def expand_table(
    cnp.ndarray cells not None, cnp.ndarray kinds not None, cnp.ndarray starts not None,
    cnp.ndarray bins not None,
):
    cdef cnp.npy_intp rows = cells.shape[0], features = cells.shape[1]
    cdef cnp.npy_intp[2] shape = [rows, bins.shape[1]]
    cdef cnp.ndarray inputs = cnp.PyArray_ZEROS(2, shape, cnp.PyArray_TYPE(cells), False)
    cdef cnp.npy_intp* kind = <cnp.npy_intp*>address(kinds)
    cdef cnp.npy_intp* start = <cnp.npy_intp*>address(starts)
    if cnp.PyArray_TYPE(cells) == cnp.NPY_FLOAT32:
        expand_rows(
            <float*>address(cells), rows, features, kind, start, <float*>address(bins),
            <float*>address(inputs),
        )
    else:
        expand_rows(
            <double*>address(cells), rows, features, kind, start, <double*>address(bins),
            <double*>address(inputs),
        )
    return inputs
