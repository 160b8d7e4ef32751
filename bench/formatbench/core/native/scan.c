/* Read consecutive records of a file, a window at a time. Each is checksummed, and its image is copied out,
 * while the window is in the CPU cache. What remains of the records is small, and is parsed afterwards. */

#define _POSIX_C_SOURCE 200809L
#define _FILE_OFFSET_BITS 64
#include <unistd.h>

#include "core.h"

/* The window, and as many bytes of images, fit in a level 2 cache. */
enum { WINDOW_BYTES = 128 << 10, PAGE_BYTES = 4096, LENGTH_BYTES = 5 };

/* Writes an Example of `entries` without `entry`, and returns its size. `out` precedes their record. */
static size_t write_rest(uint8_t *out, Slice entries, Slice entry) {
    size_t before = (size_t)(entry.data - entries.data), size = entries.size - entry.size;
    *out++ = TAG(1);
    for (int n = 0; n < LENGTH_BYTES; n++) *out++ = (size >> 7 * n & 0x7F) | (n < LENGTH_BYTES - 1) << 7;
    memmove(out, entries.data, before);
    memmove(out + before, entry.data + entry.size, size - before);
    return 1 + LENGTH_BYTES + size;
}

bool scan_records(const Scan *scan) {
    uint64_t start = load64(scan->offsets), values_end = load64(scan->ends), rest_end = 0;
    Slice window = {NULL, 0};
    for (size_t row = 0; row < scan->record_count; row++) {
        uint64_t size = load64(scan->offsets + 8 * (row + 1)) - start;
        if (!window.size) {
            uint64_t read_size = size;
            for (size_t next = row + 2; next <= scan->record_count; next++) {
                uint64_t longer = load64(scan->offsets + 8 * next) - start;
                if (longer > WINDOW_BYTES) break;
                read_size = longer;
            }
            /* The window follows the rest. storage/buffers.py explains its alignment. */
            size_t at = rest_end + (start - rest_end - (uintptr_t)scan->rest) % PAGE_BYTES;
            if (at > scan->rest_size || read_size > scan->rest_size - at ||
                pread(scan->descriptor, scan->rest + at, read_size, (off_t)start) != (ssize_t)read_size)
                return false;
            window = (Slice){scan->rest + at, read_size};
        }
        if (size > window.size || values_end > scan->values_size || size > scan->values_size - values_end ||
            !check_record((Slice){window.data, size}, scan->check_crc, scan->values + values_end))
            return false;
        Slice payload = {window.data + HEADER_BYTES, size - HEADER_BYTES - FOOTER_BYTES};
        Slice entries, entry, value;
        if (!find_bytes_entry(payload, scan->key, &entries, &entry, &value)) return false;
        memmove(scan->values + values_end, value.data, value.size);
        values_end += value.size;
        memcpy(scan->ends + 8 * (row + 1), &values_end, sizeof values_end);
        uint64_t span[3] = {0, rest_end, write_rest(scan->rest + rest_end, entries, entry)};
        memcpy(scan->spans + row * sizeof span, span, sizeof span);
        rest_end += span[2];
        start += size;
        window = (Slice){window.data + size, window.size - size};
    }
    return true;
}
