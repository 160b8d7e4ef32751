/* The Python bindings. They validate arguments, allocate results, and release the GIL during the work.
 * It uses the stable ABI and the buffer protocol, so one build serves every Python and every NumPy. */

#define Py_LIMITED_API 0x030E0000
#include <Python.h>

#include "core.h"

#define SPAN_BYTES 24

/* numpy.empty and four dtypes, kept for the life of the process. */
static PyObject *empty, *bool_type, *uint8_type, *float32_type, *int64_type;

/* Buffers that stay exported, and so cannot be freed or resized, until the call ends. */
typedef struct {
    Py_buffer *views;
    size_t count;
} Held;

static bool hold(Held *held, PyObject *object, Slice *slice) {
    Py_buffer *view = &held->views[held->count];
    if (PyObject_GetBuffer(object, view, PyBUF_SIMPLE) < 0) return false;
    held->count++;
    *slice = (Slice){view->buf, (size_t)view->len};
    return true;
}

static void release(Held *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
    PyMem_Free(held->views);
}

/* Allocates uninitialized memory for a table. */
static void *allocate(size_t rows, size_t row_bytes) {
    void *memory = row_bytes && rows > PY_SSIZE_T_MAX / row_bytes ? NULL : PyMem_Malloc(rows * row_bytes);
    if (!memory) PyErr_NoMemory();
    return memory;
}

/* Puts a new array in a tuple, which keeps it alive, and returns its memory. */
static void *add_array(PyObject *tuple, Py_ssize_t slot, size_t count, PyObject *dtype) {
    PyObject *length = PyLong_FromSize_t(count);
    PyObject *array = length ? PyObject_CallFunctionObjArgs(empty, length, dtype, NULL) : NULL;
    Py_XDECREF(length);
    Py_buffer view;
    if (!array || PyTuple_SetItem(tuple, slot, array) < 0) return NULL;
    if (PyObject_GetBuffer(array, &view, PyBUF_WRITABLE) < 0) return NULL;
    void *memory = view.buf;
    PyBuffer_Release(&view);
    return memory;
}

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

/* Reads the key and the kind at the front of a tuple of `length` items. */
static bool read_key(PyObject *item, Py_ssize_t length, Slice *key, int *kind) {
    char *text;
    Py_ssize_t size;
    if (!PyTuple_Check(item) || PyTuple_Size(item) != length)
        return refuse("a column is not a tuple that fits");
    if (PyBytes_AsStringAndSize(PyTuple_GetItem(item, 0), &text, &size) < 0) return false;
    long number = PyLong_AsLong(PyTuple_GetItem(item, 1));
    if (number < BYTES_LIST || number > INT64_LIST) return refuse("a kind is 1, 2 or 3");
    *key = (Slice){(const uint8_t *)text, (size_t)size};
    *kind = (int)number;
    return true;
}

static PyObject *py_crc32c(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    int by_table;
    uint32_t crc;
    if (!PyArg_ParseTuple(args, "y*p", &data, &by_table)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    crc = (by_table ? crc32c_by_table : crc32c)(0, data.buf, (size_t)data.len);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(crc);
}

static PyObject *py_frame(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data, spans;
    Py_ssize_t start;
    int check_crc, fault = NO_FAULT;
    if (!PyArg_ParseTuple(args, "y*nw*p", &data, &start, &spans, &check_crc)) return NULL;
    size_t count = 0, position = (size_t)start;
    bool fits = (start >= 0 && start <= data.len) || refuse("the start lies outside the data");
    if (fits) {
        Slice all = {data.buf, (size_t)data.len};
        Py_BEGIN_ALLOW_THREADS
        count = find_records(all, &position, spans.buf, (size_t)spans.len / SPAN_BYTES, check_crc, &fault);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&spans);
    return fits ? Py_BuildValue("nni", (Py_ssize_t)count, (Py_ssize_t)position, fault) : NULL;
}

static PyObject *py_scan(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer offsets, key, values, ends, rest, spans;
    int descriptor, check_crc;
    if (!PyArg_ParseTuple(args, "iy*y*pw*w*w*w*", &descriptor, &offsets, &key, &check_crc, &values, &ends,
                          &rest, &spans))
        return NULL;
    Scan scan = {.descriptor = descriptor, .check_crc = check_crc, .key = {key.buf, (size_t)key.len},
                 .record_count = (size_t)spans.len / SPAN_BYTES, .offsets = offsets.buf,
                 .values = values.buf, .ends = ends.buf, .rest = rest.buf, .spans = spans.buf,
                 .values_size = (size_t)values.len, .rest_size = (size_t)rest.len};
    bool is_valid = ((size_t)offsets.len / 8 == scan.record_count + 1 && ends.len == offsets.len) ||
                    refuse("offsets and ends need one more item than spans has rows");
    if (is_valid) {
        Py_BEGIN_ALLOW_THREADS
        is_valid = scan_records(&scan);
        Py_END_ALLOW_THREADS
    }
    Py_buffer *views[] = {&offsets, &key, &values, &ends, &rest, &spans};
    for (size_t n = 0; n < sizeof views / sizeof *views; n++) PyBuffer_Release(views[n]);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_valid);
}

/* Returns one key's arrays, and stores their pointers in `wanted`. Most keys have one value a record:
 * they share the offsets of the first, which `singles` borrows. */
static PyObject *new_column(Wanted *wanted, size_t records, PyObject **singles) {
    int each = records ? wanted->each : -1;
    bool shares = each == 1 && *singles;
    PyObject *column = Py_BuildValue("OOOOi", Py_None, Py_None, shares ? *singles : Py_None, Py_None, each);
    bool bytes = wanted->kind == BYTES_LIST;
    PyObject *dtype = bytes ? uint8_type : wanted->kind == FLOAT_LIST ? float32_type : int64_type;
    if (column && (wanted->values = add_array(column, 0, bytes ? wanted->bytes : wanted->count, dtype)) &&
        (!bytes || (wanted->items = add_array(column, 1, wanted->count + 1, int64_type))) &&
        (shares || (wanted->offsets = add_array(column, 2, records + 1, int64_type))) &&
        (!wanted->any_absent || (wanted->absent = add_array(column, 3, records, bool_type)))) {
        if (each == 1) *singles = PyTuple_GetItem(column, 2);
        return column;
    }
    Py_XDECREF(column);
    return NULL;
}

static PyObject *parse(const Slice *blocks, size_t block_count, Slice spans, Wanted *wanted, size_t keys) {
    size_t records = spans.size / SPAN_BYTES;
    Cell *cells = allocate(records, keys * sizeof *cells);
    if (!cells) return NULL;
    bool inside = true, ordinary = true;
    Py_BEGIN_ALLOW_THREADS
    for (size_t row = 0; row < records && inside && ordinary; row++) {
        const uint8_t *span = spans.data + row * SPAN_BYTES;
        uint64_t block = load64(span), start = load64(span + 8), size = load64(span + 16);
        inside = block < block_count && start <= blocks[block].size && size <= blocks[block].size - start;
        if (inside)
            ordinary = locate_record((Slice){blocks[block].data + start, size}, !row, wanted, keys,
                                     cells + row * keys);
    }
    Py_END_ALLOW_THREADS

    PyObject *singles = NULL;
    PyObject *columns = inside || refuse("a span lies outside its block") ? PyList_New(0) : NULL;
    for (size_t n = 0; columns && ordinary && n < keys; n++) {
        PyObject *column = new_column(&wanted[n], records, &singles);
        if (!column || PyList_Append(columns, column) < 0) Py_CLEAR(columns);
        Py_XDECREF(column);
    }
    if (columns && ordinary) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t n = 0; ordinary && n < keys; n++)
            ordinary = fill_column(&wanted[n], records ? cells + n : cells, keys, records);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(cells);
    if (!columns || ordinary) return columns;
    Py_DECREF(columns);
    Py_RETURN_NONE;
}

static PyObject *py_parse(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *block_list, *span_array, *key_list, *result = NULL;
    if (!PyArg_ParseTuple(args, "OOO", &block_list, &span_array, &key_list)) return NULL;
    /* Copy into tuples, since another thread could empty a list. */
    PyObject *block_tuple = PySequence_Tuple(block_list);
    PyObject *key_tuple = block_tuple ? PySequence_Tuple(key_list) : NULL;
    if (key_tuple) {
        size_t block_count = (size_t)PyTuple_Size(block_tuple), keys = (size_t)PyTuple_Size(key_tuple);
        Held held = {allocate(block_count + 1, sizeof(Py_buffer)), 0};
        Slice *blocks = allocate(block_count, sizeof *blocks), spans;
        Wanted *wanted = allocate(keys + 1, sizeof *wanted);
        bool ready = held.views && blocks && wanted && hold(&held, span_array, &spans);
        if (ready) memset(wanted, 0, (keys + 1) * sizeof *wanted);
        for (size_t n = 0; ready && n < block_count; n++)
            ready = hold(&held, PyTuple_GetItem(block_tuple, (Py_ssize_t)n), &blocks[n]);
        for (size_t n = 0; ready && n < keys; n++)
            ready = read_key(PyTuple_GetItem(key_tuple, (Py_ssize_t)n), 2, &wanted[n].key, &wanted[n].kind);
        if (ready) result = parse(blocks, block_count, spans, wanted, keys);
        release(&held);
        PyMem_Free(blocks);
        PyMem_Free(wanted);
    }
    Py_XDECREF(block_tuple);
    Py_XDECREF(key_tuple);
    return result;
}

static PyObject *encode(const Column *columns, size_t keys, size_t records) {
    uint32_t *bodies = allocate(records, (keys + 1) * sizeof *bodies);
    PyObject *result = bodies ? Py_BuildValue("OO", Py_None, Py_None) : NULL;
    int64_t *offsets = result ? add_array(result, 1, records + 1, int64_type) : NULL;
    uint8_t *out = NULL;
    Outcome outcome = ENCODED;
    if (offsets) {
        size_t total = 0, size = 0;
        offsets[0] = 0;
        Py_BEGIN_ALLOW_THREADS
        for (size_t row = 0; row < records && outcome == ENCODED; row++) {
            outcome = measure_record(columns, keys, row, bodies + row * (keys + 1), &size);
            if (size > PY_SSIZE_T_MAX - total) outcome = TOO_LARGE;
            offsets[row + 1] = (int64_t)(total += size);
        }
        Py_END_ALLOW_THREADS
        if (outcome == ENCODED) out = add_array(result, 0, total, uint8_type);
    }
    if (out) {
        Py_BEGIN_ALLOW_THREADS
        for (size_t row = 0; row < records && outcome == ENCODED; row++)
            outcome = write_record(columns, keys, row, bodies + row * (keys + 1), out + offsets[row],
                                   (size_t)(offsets[row + 1] - offsets[row]));
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(bodies);
    if (out && outcome == ENCODED) return result;
    Py_XDECREF(result);
    if (outcome == TOO_LARGE) Py_RETURN_NONE;
    if (outcome == BAD_OFFSETS) refuse("a column's offsets do not fit its values");
    return NULL;
}

static PyObject *py_encode(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *list, *tuple, *result = NULL;
    Py_ssize_t records;
    if (!PyArg_ParseTuple(args, "On", &list, &records) || !(tuple = PySequence_Tuple(list))) return NULL;
    size_t keys = (size_t)PyTuple_Size(tuple);
    Held held = {allocate(keys, 3 * sizeof(Py_buffer)), 0};
    Column *columns = allocate(keys, sizeof *columns);
    bool ready = held.views && columns && (records >= 0 || refuse("the number of records is negative"));
    for (size_t n = 0; ready && n < keys; n++) {
        PyObject *item = PyTuple_GetItem(tuple, (Py_ssize_t)n);
        Column *column = memset(&columns[n], 0, sizeof *column);
        ready = read_key(item, 5, &column->key, &column->kind) &&
                hold(&held, PyTuple_GetItem(item, 2), &column->values) &&
                (column->kind != BYTES_LIST || hold(&held, PyTuple_GetItem(item, 3), &column->items)) &&
                hold(&held, PyTuple_GetItem(item, 4), &column->offsets) &&
                (column->offsets.size / 8 == (size_t)records + 1 ||
                 refuse("a column has another number of rows"));
    }
    if (ready) result = encode(columns, keys, (size_t)records);
    release(&held);
    PyMem_Free(columns);
    Py_DECREF(tuple);
    return result;
}

static PyMethodDef methods[] = {
    {"crc32c", py_crc32c, METH_VARARGS, "crc32c(data, by_table) -> the unmasked checksum"},
    {"frame", py_frame, METH_VARARGS,
     "frame(data, start, spans, check_crc) -> (count, end, fault), filling the int64 rows of spans"},
    {"scan", py_scan, METH_VARARGS,
     "scan(descriptor, offsets, key, check_crc, values, ends, rest, spans) -> False to decline; see core.h"},
    {"parse", py_parse, METH_VARARGS,
     "parse(blocks, spans, [(key, kind)]) -> [(values, items, offsets, absent, each)], or None to decline"},
    {"encode", py_encode, METH_VARARGS,
     "encode([(key, kind, values, items, offsets)], records) -> (framed bytes, offsets), or None past 2 GiB"},
    {NULL, NULL, 0, NULL},
};

extern PyMethodDef planes_methods[], sums_methods[];

static struct PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT,
                                        .m_name = "formatbench.core._native",
                                        .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    bool ready = numpy && (empty = PyObject_GetAttrString(numpy, "empty")) &&
                 (bool_type = PyObject_CallMethod(numpy, "dtype", "s", "bool")) &&
                 (uint8_type = PyObject_CallMethod(numpy, "dtype", "s", "uint8")) &&
                 (float32_type = PyObject_CallMethod(numpy, "dtype", "s", "float32")) &&
                 (int64_type = PyObject_CallMethod(numpy, "dtype", "s", "int64"));
    Py_XDECREF(numpy);
    PyObject *module = ready ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddStringConstant(module, "CRC", crc32c_start()) < 0 ||
                   PyModule_AddFunctions(module, planes_methods) < 0 ||
                   PyModule_AddFunctions(module, sums_methods) < 0))
        Py_CLEAR(module);
    return module;
}
