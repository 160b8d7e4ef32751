/* Interleaved uint8 pixels to planes of uint8 or normalized float32, in one pass, for images/normalization.py. */

#define Py_LIMITED_API 0x030E0000
#include <Python.h>

#include "core.h"

typedef struct {
    const uint8_t *pixels;
    void *planes;
    const float *scale, *shift; /* One for each channel, or NULL for planes of uint8. */
    Py_ssize_t images, area;
} Work;

/* Plain loops over the three channels at once, which compilers vectorise. */
ALWAYS_INLINE void to_bytes(const uint8_t *restrict in, uint8_t *restrict out, Py_ssize_t area) {
    for (Py_ssize_t at = 0; at < area; at++)
        for (int channel = 0; channel < 3; channel++) out[channel * area + at] = in[3 * at + channel];
}

ALWAYS_INLINE void to_floats(const uint8_t *restrict in, float *restrict out, Py_ssize_t area,
                             const float *restrict scale, const float *restrict shift) {
    for (Py_ssize_t at = 0; at < area; at++)
        for (int channel = 0; channel < 3; channel++)
            out[channel * area + at] = in[3 * at + channel] * scale[channel] - shift[channel];
}

ALWAYS_INLINE void run(Work work) {
    for (Py_ssize_t image = 0; image < work.images; image++) {
        Py_ssize_t start = image * 3 * work.area;
        const uint8_t *in = work.pixels + start;
        if (work.scale) to_floats(in, (float *)work.planes + start, work.area, work.scale, work.shift);
        else to_bytes(in, (uint8_t *)work.planes + start, work.area);
    }
}

/* Before AVX2, x86 has no cheap way to pick every third byte. */
#ifdef __x86_64__
__attribute__((target("avx2"))) static void run_avx2(Work work) { run(work); }
#endif

static void run_fastest(Work work) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        run_avx2(work);
        return;
    }
#endif
    run(work);
}

static PyObject *py_split(PyObject *module, PyObject *arguments) {
    Py_buffer pixels, planes;
    Py_ssize_t area;
    float scale[3], shift[3];
    if (!PyArg_ParseTuple(arguments, "y*w*n|(fff)(fff)", &pixels, &planes, &area, scale, scale + 1, scale + 2,
                          shift, shift + 1, shift + 2))
        return NULL;
    int floats = PyTuple_Size(arguments) == 5;
    int fits = area > 0 && pixels.len % 3 == 0 && pixels.len / 3 % area == 0 &&
               planes.len / (floats ? (Py_ssize_t)sizeof(float) : 1) == pixels.len;
    if (fits) {
        Work work = {pixels.buf, planes.buf, floats ? scale : NULL, shift, pixels.len / 3 / area, area};
        Py_BEGIN_ALLOW_THREADS
        run_fastest(work);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&pixels);
    PyBuffer_Release(&planes);
    if (fits) return Py_NewRef(Py_None);
    return PyErr_Format(PyExc_ValueError, "the pixels and the planes are not the same whole RGB images");
}

PyMethodDef planes_methods[] = {
    {"split", py_split, METH_VARARGS, "split(pixels, planes, area[, scale, shift]): fill the planes"},
    {NULL, NULL, 0, NULL},
};
