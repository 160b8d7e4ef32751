/* Exact sums over uint8 pixels for images/pixel_statistics.py, and checksums of rows for core/checksums.py. */

#define Py_LIMITED_API 0x030E0000
#include <Python.h>

#include "core.h"

/* A multiple of three, so that a lane only ever meets one channel, and of a vector's width. */
#define LANES 48
/* So many bytes can be added in 16 bits. Wider lanes would take twice the time. */
#define STEPS 256

typedef struct {
    uint64_t sums[3], squares[3];
} Totals;

ALWAYS_INLINE uint8_t value_at(const uint8_t *values, const uint8_t *others, Py_ssize_t at) {
    if (!others) return values[at];
    return values[at] > others[at] ? values[at] - others[at] : others[at] - values[at];
}

ALWAYS_INLINE Totals add(const uint8_t *values, const uint8_t *others, Py_ssize_t count) {
    Totals totals = {{0}, {0}};
    uint64_t all_sums[LANES] = {0}, all_squares[LANES] = {0};
    Py_ssize_t at = 0;
    while (count - at >= LANES) {
        uint16_t sums[LANES] = {0}, wrapped_squares[LANES] = {0}, high_bytes[LANES] = {0};
        for (int step = 0; step < STEPS && count - at >= LANES; step++, at += LANES)
            for (int lane = 0; lane < LANES; lane++) {
                uint16_t value = value_at(values, others, at + lane), square = value * value;
                sums[lane] += value;
                wrapped_squares[lane] += square;
                high_bytes[lane] += square >> 8;
            }
        for (int lane = 0; lane < LANES; lane++) {
            /* The squares' low bytes add up to less than 16 bits, so the wrapped sum gives them exactly. */
            uint32_t high = (uint32_t)high_bytes[lane] << 8;
            all_sums[lane] += sums[lane];
            all_squares[lane] += high + (uint16_t)(wrapped_squares[lane] - high);
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        totals.sums[lane % 3] += all_sums[lane];
        totals.squares[lane % 3] += all_squares[lane];
    }
    for (; at < count; at++) {
        uint32_t value = value_at(values, others, at);
        totals.sums[at % 3] += value;
        totals.squares[at % 3] += value * value;
    }
    return totals;
}

/* Two copies of the loop, so that neither has a branch to keep it from being vectorised. */
ALWAYS_INLINE Totals run(const uint8_t *values, const uint8_t *others, Py_ssize_t count) {
    return others ? add(values, others, count) : add(values, NULL, count);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static Totals run_avx2(const uint8_t *values, const uint8_t *others,
                                                       Py_ssize_t count) {
    return run(values, others, count);
}
#endif

static Totals run_fastest(const uint8_t *values, const uint8_t *others, Py_ssize_t count) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return run_avx2(values, others, count);
#endif
    return run(values, others, count);
}

static PyObject *py_thirds(PyObject *module, PyObject *arguments) {
    Py_buffer values, others = {0};
    if (!PyArg_ParseTuple(arguments, "y*|y*", &values, &others)) return NULL;
    Totals totals = {{0}, {0}};
    int fits = !others.obj || others.len == values.len;
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        totals = run_fastest(values.buf, others.buf, values.len);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&values);
    if (others.obj) PyBuffer_Release(&others);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the two arrays differ in size");
    const uint64_t *sums = totals.sums, *squares = totals.squares;
    return Py_BuildValue("(KKK)(KKK)", sums[0], sums[1], sums[2], squares[0], squares[1], squares[2]);
}

/* An odd multiplier preserves any change to one column's checksum, and makes their order significant. */
#define MIX_MULTIPLIER 0x9E3779B1u
/* Fewer bytes take less time than handing the GIL to another thread and waiting for it. */
#define MIN_UNLOCKED_BYTES (256 << 10)

typedef struct {
    Py_buffer values, offsets; /* without offsets, each row is one value */
    size_t value_count;
} Rows;

static bool export_rows(PyObject *column, Rows *rows) {
    bool is_ragged = PyTuple_Check(column);
    PyObject *values = is_ragged ? PyTuple_GetItem(column, 0) : column;
    PyObject *offsets = values && is_ragged ? PyTuple_GetItem(column, 1) : NULL;
    if (!values || (is_ragged && !offsets) || PyObject_GetBuffer(values, &rows->values, PyBUF_STRIDES) < 0)
        return false;
    rows->value_count = rows->values.ndim ? (size_t)rows->values.shape[0] : 0;
    return !is_ragged || PyObject_GetBuffer(offsets, &rows->offsets, PyBUF_STRIDES) == 0;
}

static bool has_row_count(const Rows *rows, size_t row_count) {
    const Py_buffer *offsets = &rows->offsets;
    if (!PyBuffer_IsContiguous(&rows->values, 'C')) return false;
    if (!offsets->obj) return rows->value_count == row_count;
    return PyBuffer_IsContiguous(offsets, 'C') && (size_t)offsets->len == (row_count + 1) * 8;
}

static bool mix_rows(const Rows *rows, uint8_t *checksums, size_t row_count) {
    const uint8_t *values = rows->values.buf, *offsets = rows->offsets.obj ? rows->offsets.buf : NULL;
    size_t value_bytes = rows->value_count ? (size_t)rows->values.len / rows->value_count : 0;
    for (size_t row = 0; row < row_count; row++) {
        uint64_t start = offsets ? load64(offsets + 8 * row) : row;
        uint64_t stop = offsets ? load64(offsets + 8 * row + 8) : row + 1;
        if (start > stop || stop > rows->value_count) return false;
        uint32_t crc = crc32c(0, values + start * value_bytes, (stop - start) * value_bytes);
        crc ^= load32(checksums + 4 * row) * MIX_MULTIPLIER;
        memcpy(checksums + 4 * row, &crc, sizeof crc);
    }
    return true;
}

static PyObject *py_mix_checksums(PyObject *module, PyObject *arguments) {
    PyObject *columns;
    Py_buffer out;
    if (!PyArg_ParseTuple(arguments, "O!w*", &PyTuple_Type, &columns, &out)) return NULL;
    size_t column_count = (size_t)PyTuple_Size(columns), row_count = (size_t)out.len / 4, total_bytes = 0;
    Rows *rows = PyMem_Calloc(column_count, sizeof *rows);
    bool is_valid = rows || PyErr_NoMemory();
    for (size_t n = 0; is_valid && n < column_count; n++) {
        is_valid = export_rows(PyTuple_GetItem(columns, (Py_ssize_t)n), &rows[n]) &&
                   has_row_count(&rows[n], row_count);
        total_bytes += (size_t)rows[n].values.len;
    }
    PyThreadState *thread = is_valid && total_bytes >= MIN_UNLOCKED_BYTES ? PyEval_SaveThread() : NULL;
    memset(out.buf, 0, (size_t)out.len);
    for (size_t n = 0; is_valid && n < column_count; n++) is_valid = mix_rows(&rows[n], out.buf, row_count);
    if (thread) PyEval_RestoreThread(thread);
    for (size_t n = 0; rows && n < column_count; n++) {
        PyBuffer_Release(&rows[n].values);
        PyBuffer_Release(&rows[n].offsets);
    }
    PyMem_Free(rows);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_valid);
}

PyMethodDef sums_methods[] = {
    {"mix_checksums", py_mix_checksums, METH_VARARGS,
     "mix_checksums(columns, out): each row's checksum over arrays and (values, int64 offsets) pairs. "
     "False if one is not contiguous or has invalid offsets"},
    {"thirds", py_thirds, METH_VARARGS,
     "thirds(values[, others]): the sums, and the sums of squares, of every third byte or absolute difference"},
    {NULL, NULL, 0, NULL},
};
