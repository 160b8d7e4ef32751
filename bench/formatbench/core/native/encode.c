/* Encode rows of columns as framed Examples, with the keys in the order given. */

#include "core.h"

/* A bounds-checked output buffer. */
typedef struct {
    uint8_t *at, *end;
    bool overrun;
} Sink;

static inline size_t varint_size(uint64_t value) {
    if (value < 0x4000) return 1 + (value >= 0x80);
    size_t size = 2;
    for (value >>= 14; value; value >>= 7) size++;
    return size;
}

static inline uint64_t field_size(uint64_t body) {
    return body < 0x80 ? 2 + body : 1 + varint_size(body) + body;
}

/* Entries `first` to `first + 1` of int64 offsets, if they are in order and within `limit`. */
static inline bool bounds(Slice offsets, size_t first, size_t limit, size_t *start, size_t *stop) {
    if (first + 2 > offsets.size / 8) return false;
    uint64_t from = load64(offsets.data + 8 * first), to = load64(offsets.data + 8 * first + 8);
    *start = (size_t)from;
    *stop = (size_t)to;
    return from <= to && to <= limit;
}

static inline bool row_bounds(const Column *column, size_t row, size_t *start, size_t *stop) {
    size_t limit = column->kind == BYTES_LIST   ? column->items.size / 8
                   : column->kind == FLOAT_LIST ? column->values.size / 4
                                                : column->values.size / 8;
    return bounds(column->offsets, row, limit, start, stop);
}

/* Numbers are packed into one field, which an empty list leaves out. */
static inline uint64_t list_size(const Column *column, uint64_t body) {
    return column->kind == BYTES_LIST || !body ? body : field_size(body);
}

static inline uint64_t entry_size(const Column *column, uint64_t list) {
    return field_size(column->key.size) + field_size(field_size(list));
}

Outcome measure_record(const Column *columns, size_t keys, size_t row, uint32_t *bodies, size_t *size) {
    uint64_t entries = 0;
    for (size_t n = 0; n < keys; n++) {
        const Column *column = &columns[n];
        size_t start, stop, from, to;
        uint64_t body = 0;
        if (!row_bounds(column, row, &start, &stop)) return BAD_OFFSETS;
        if (column->kind == FLOAT_LIST) {
            body = 4 * (uint64_t)(stop - start);
        } else if (column->kind == INT64_LIST) {
            for (size_t at = start; at < stop; at++)
                body += varint_size(load64(column->values.data + 8 * at));
        } else {
            for (size_t at = start; at < stop; at++) {
                if (!bounds(column->items, at, column->values.size, &from, &to)) return BAD_OFFSETS;
                body += field_size(to - from);
            }
        }
        entries += field_size(entry_size(column, list_size(column, body)));
        if (field_size(entries) > MAX_RECORD_BYTES) return TOO_LARGE;
        bodies[n] = (uint32_t)body;
    }
    /* The slot past the last key keeps the size of all entries. */
    bodies[keys] = (uint32_t)entries;
    *size = HEADER_BYTES + (size_t)field_size(entries) + FOOTER_BYTES;
    return ENCODED;
}

static inline bool has_room(Sink *sink, size_t size) {
    if (size > (size_t)(sink->end - sink->at)) sink->overrun = true;
    return !sink->overrun;
}

ALWAYS_INLINE void put_varint(Sink *sink, uint64_t value) {
    if (sink->end - sink->at < 10 && !has_room(sink, varint_size(value))) return;
    for (; value >= 0x80; value >>= 7) *sink->at++ = (uint8_t)(value | 0x80);
    *sink->at++ = (uint8_t)value;
}

ALWAYS_INLINE void put_header(Sink *sink, int number, uint64_t size) {
    if (size < 0x80 && sink->end - sink->at >= 2) {
        *sink->at++ = TAG(number);
        *sink->at++ = (uint8_t)size;
    } else {
        put_varint(sink, TAG(number));
        put_varint(sink, size);
    }
}

ALWAYS_INLINE void put_field(Sink *sink, const uint8_t *data, size_t size) {
    put_header(sink, 1, size);
    if (!size || !has_room(sink, size)) return;
    memcpy(sink->at, data, size);
    sink->at += size;
}

ALWAYS_INLINE void put_integer(Sink *sink, uint64_t value) {
    /* Pixels take one or two bytes at random, so a branch would often be mispredicted. */
    if (value < 0x4000 && sink->end - sink->at >= 2) {
        size_t wide = value >= 0x80;
        sink->at[0] = (uint8_t)((value & 0x7F) | wide << 7);
        sink->at[1] = (uint8_t)(value >> 7);
        sink->at += 1 + wide;
    } else {
        put_varint(sink, value);
    }
}

Outcome write_record(const Column *columns, size_t keys, size_t row, const uint32_t *bodies, uint8_t *out,
                     size_t size) {
    Sink sink = {out + HEADER_BYTES, out + size - FOOTER_BYTES, false};
    put_header(&sink, 1, bodies[keys]);
    for (size_t n = 0; n < keys; n++) {
        const Column column = columns[n];
        size_t start, stop, from, to;
        uint64_t list = list_size(&column, bodies[n]);
        if (!row_bounds(&column, row, &start, &stop)) return BAD_OFFSETS;
        put_header(&sink, 1, entry_size(&column, list));
        put_field(&sink, column.key.data, column.key.size);
        put_header(&sink, 2, field_size(list));
        put_header(&sink, column.kind, list);
        if (start == stop) continue;
        if (column.kind == FLOAT_LIST) {
            put_field(&sink, column.values.data + 4 * start, 4 * (stop - start));
        } else if (column.kind == INT64_LIST) {
            put_header(&sink, 1, bodies[n]);
            for (size_t at = start; at < stop; at++) put_integer(&sink, load64(column.values.data + 8 * at));
        } else {
            for (size_t at = start; at < stop; at++) {
                if (!bounds(column.items, at, column.values.size, &from, &to)) return BAD_OFFSETS;
                put_field(&sink, column.values.data + from, to - from);
            }
        }
    }
    if (sink.overrun || sink.at != sink.end) return BAD_OFFSETS;
    frame_record(out, size - HEADER_BYTES - FOOTER_BYTES);
    return ENCODED;
}
