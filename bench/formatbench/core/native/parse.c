/* Parse canonical Examples: those that protobuf's own writers give, with their keys in any order.
 *
 *     Example = [1: (1: entry)*]     entry = 1: key, 2: [kind: list]
 *     list    = (1: bytes)*  or  [1: packed floats]  or  [1: packed varints]
 *
 * Anything else, valid or not, is declined and left to protobuf. This also applies to features that
 * were not requested, so both paths reject the same records. */

#include "core.h"

enum { LONGEST_VARINT = 10, LONGEST_LENGTH = 5 };

/* Consumes one field with this tag from the start of `rest`. */
ALWAYS_INLINE bool take_field(Slice *rest, uint8_t tag, Slice *body) {
    const uint8_t *at = rest->data;
    size_t left = rest->size, used = 2;
    if (left < 2 || at[0] != tag) return false;
    uint64_t size = at[1];
    if (RARELY(size & 0x80)) {
        size &= 0x7F;
        for (uint8_t byte = 0x80; byte & 0x80; used++) {
            if (used == left || used > LONGEST_LENGTH) return false;
            byte = at[used];
            size |= (uint64_t)(byte & 0x7F) << 7 * (used - 1);
        }
    }
    if (size > left - used) return false;
    *body = (Slice){at + used, size};
    *rest = (Slice){at + used + size, left - used - size};
    return true;
}

/* The same, for a field that must be all that is left. */
ALWAYS_INLINE bool only_field(Slice rest, uint8_t tag, Slice *body) {
    return take_field(&rest, tag, body) && !rest.size;
}

/* Returns the position after one varint, or NULL. */
static inline const uint8_t *take_varint(const uint8_t *at, const uint8_t *end, uint64_t *value) {
    uint64_t sum = 0;
    for (int n = 0; n < LONGEST_VARINT && at < end; n++) {
        uint8_t byte = *at++;
        sum |= (uint64_t)(byte & 0x7F) << 7 * n;
        if (byte & 0x80) continue;
        *value = sum;
        return n == LONGEST_VARINT - 1 && byte > 1 ? NULL : at;
    }
    return NULL;
}

static bool check_varints(Slice packed) {
    const uint8_t *at = packed.data, *end = at + packed.size;
    uint64_t value;
    while (at && at < end) at = take_varint(at, end, &value);
    return at != NULL;
}

static inline size_t count_varints(Slice packed) {
    if (packed.size == 1) return packed.data[0] < 0x80;
    size_t count = 0, at = 0;
    for (; packed.size - at >= 8; at += 8) {
        uint64_t last_bytes = ~load64(packed.data + at) >> 7 & 0x0101010101010101u;
        count += last_bytes * 0x0101010101010101u >> 56;
    }
    for (; at < packed.size; at++) count += packed.data[at] < 0x80;
    return count;
}

/* Describes a list in `cell`, and adds the lengths of its bytes values to `bytes`. */
ALWAYS_INLINE bool measure_list(Slice list, int kind, Cell *cell, size_t *bytes) {
    Slice values = list;
    size_t count = 0;
    if (kind == BYTES_LIST) {
        for (Slice item; list.size; count++) {
            if (!take_field(&list, TAG(1), &item)) return false;
            *bytes += item.size;
        }
    } else if (list.size) {
        if (!only_field(list, TAG(1), &values) || (kind == FLOAT_LIST && values.size % 4)) return false;
        count = kind == FLOAT_LIST ? values.size / 4 : count_varints(values);
    }
    *cell = (Cell){values.data, (uint32_t)values.size, (int32_t)count};
    return true;
}

ALWAYS_INLINE bool same_bytes(Slice a, Slice b) {
    if (a.size != b.size) return false;
    /* Keys are short, and a few overlapping loads cost less than a call to memcmp. */
    const uint8_t *x = a.data, *y = b.data;
    size_t size = a.size;
    if (size < 4)
        return !size || !((x[0] ^ y[0]) | (x[size / 2] ^ y[size / 2]) | (x[size - 1] ^ y[size - 1]));
    if (size <= 8) return !((load32(x) ^ load32(y)) | (load32(x + size - 4) ^ load32(y + size - 4)));
    for (size_t at = 0; size - at > 8; at += 8)
        if (load64(x + at) != load64(y + at)) return false;
    return load64(x + size - 8) == load64(y + size - 8);
}

/* Returns a requested key's index, or `keys`. Key order usually repeats, so try the predicted index first. */
static inline size_t find_key(Slice key, const Wanted *wanted, size_t keys, size_t guess) {
    if (guess < keys && same_bytes(key, wanted[guess].key)) return guess;
    size_t found = 0;
    while (found < keys && !same_bytes(key, wanted[found].key)) found++;
    return found;
}

bool find_bytes_entry(Slice record, Slice key, Slice *entries, Slice *entry, Slice *value) {
    if (record.size >= MAX_RECORD_BYTES || !only_field(record, TAG(1), entries)) return false;
    for (Slice rest = *entries, body, name, feature, list;;) {
        const uint8_t *start = rest.data;
        if (!take_field(&rest, TAG(1), &body) || !take_field(&body, TAG(1), &name)) return false;
        if (!same_bytes(name, key)) continue;
        *entry = (Slice){start, (size_t)(rest.data - start)};
        return only_field(body, TAG(2), &feature) && only_field(feature, TAG(BYTES_LIST), &list) &&
               only_field(list, TAG(1), value);
    }
}

static bool is_utf8(Slice text) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    size_t at = 0;
    while (text.size - at >= 8 && !(load64(text.data + at) & 0x8080808080808080u)) at += 8;
    while (at < text.size) {
        uint32_t code = text.data[at++];
        if (code < 0x80) continue;
        size_t more = code >= 0xF0 ? 3 : code >= 0xE0 ? 2 : 1;
        if (code < 0xC0 || code >= 0xF8 || more > text.size - at) return false;
        code &= 0x3Fu >> more;
        for (size_t n = 0; n < more; n++) {
            uint8_t byte = text.data[at++];
            if ((byte & 0xC0) != 0x80) return false;
            code = code << 6 | (byte & 0x3F);
        }
        if (code < least[more] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) return false;
    }
    return true;
}

static bool check_unwanted(Slice key, Slice feature) {
    if (!is_utf8(key)) return false;
    if (!feature.size) return true;
    int kind = feature.data[0] >> 3;
    Slice list;
    Cell cell;
    size_t bytes = 0;
    return kind >= BYTES_LIST && kind <= INT64_LIST && only_field(feature, TAG(kind), &list) &&
           measure_list(list, kind, &cell, &bytes) &&
           (kind != INT64_LIST || check_varints((Slice){cell.data, cell.size}));
}

/* Caches the pattern of an entry that was parsed, unless it has lengths among its values. */
static inline void learn_pattern(Wanted *wanted, Slice entry, const Cell *cell, size_t item_size) {
    Pattern *pattern = &wanted->pattern;
    size_t head_size = entry.size - (wanted->kind == BYTES_LIST ? item_size : cell->size);
    pattern->head_size = 0;
    if (head_size > sizeof pattern->head || (wanted->kind == BYTES_LIST && cell->count > 1)) return;
    memcpy(pattern->head, entry.data, head_size);
    pattern->head_size = (uint32_t)head_size;
    pattern->entry_size = (uint32_t)entry.size;
    pattern->item_size = (uint32_t)item_size;
    pattern->cell_size = cell->size;
    pattern->count = cell->count;
}

/* An entry that starts as the last one did has the same key, type and lengths, and needs no parsing. */
ALWAYS_INLINE bool take_by_pattern(Slice *entries, Wanted *wanted, Cell *cell) {
    const Pattern *pattern = &wanted->pattern;
    size_t head_size = pattern->head_size, entry_size = pattern->entry_size;
    if (!head_size || entry_size > entries->size ||
        !same_bytes((Slice){entries->data, head_size}, (Slice){pattern->head, head_size}))
        return false;
    Slice values = {entries->data + entry_size - pattern->cell_size, pattern->cell_size};
    int32_t count = wanted->kind == INT64_LIST ? (int32_t)count_varints(values) : pattern->count;
    *cell = (Cell){values.data, pattern->cell_size, count};
    wanted->bytes += pattern->item_size;
    *entries = (Slice){entries->data + entry_size, entries->size - entry_size};
    return true;
}

bool locate_record(Slice record, bool first, Wanted *wanted, size_t keys, Cell *cells) {
    Slice entries = record;
    if (record.size >= MAX_RECORD_BYTES || (record.size && !only_field(record, TAG(1), &entries)))
        return false;
    for (size_t n = 0; n < keys; n++) cells[n].count = UNSEEN;

    /* The entry past the last key represents the start of a record. */
    Wanted *previous = &wanted[keys];
    while (entries.size) {
        size_t n = previous->follower;
        if (n < keys && cells[n].count == UNSEEN && take_by_pattern(&entries, &wanted[n], &cells[n])) {
            previous = &wanted[n];
            continue;
        }
        Slice entry, key, feature, list, before = entries;
        if (!take_field(&entries, TAG(1), &entry) || !take_field(&entry, TAG(1), &key) ||
            !only_field(entry, TAG(2), &feature))
            return false;
        n = find_key(key, wanted, keys, n);
        if (n == keys) {
            if (!check_unwanted(key, feature)) return false;
            continue;
        }
        previous->follower = n;
        previous = &wanted[n];
        if (cells[n].count != UNSEEN) return false;
        cells[n].count = NO_KIND;
        if (!feature.size) continue;
        size_t bytes = 0;
        int kind = wanted[n].kind;
        if (!only_field(feature, TAG(kind), &list) || !measure_list(list, kind, &cells[n], &bytes))
            return false;
        wanted[n].bytes += bytes;
        learn_pattern(&wanted[n], (Slice){before.data, before.size - entries.size}, &cells[n], bytes);
    }

    for (size_t n = 0; n < keys; n++) {
        int32_t count = cells[n].count < 0 ? -1 : cells[n].count;
        if (count < 0) wanted[n].any_absent = true;
        else wanted[n].count += (size_t)count;
        wanted[n].each = first || wanted[n].each == count ? count : -1;
    }
    return true;
}

static inline bool fill_integers(const Cell *cell, uint64_t *out) {
    const uint8_t *at = cell->data, *end = at + cell->size;
    const uint64_t *stop = out + cell->count;
    if (cell->size == 1 && cell->count == 1) return (*out = *at) < 0x80;
    while (out < stop) {
        /* Pixels take one or two bytes at random, so a branch would often be mispredicted. */
        uint64_t low, high;
        if (end - at >= 2 && !((low = at[0]) & (high = at[1]) & 0x80)) {
            uint64_t wide = low >> 7;
            *out++ = (low & 0x7F) | (high << 7 & (0 - wide));
            at += 1 + wide;
        } else if (!(at = take_varint(at, end, out++))) {
            return false;
        }
    }
    return at == end;
}

static inline bool fill_bytes(const Cell *cell, const Wanted *wanted, int64_t *ends, size_t *filled) {
    Slice list = {cell->data, cell->size}, item;
    for (int32_t n = 0; n < cell->count; n++) {
        if (!take_field(&list, TAG(1), &item) || item.size > wanted->bytes - *filled) return false;
        memcpy((uint8_t *)wanted->values + *filled, item.data, item.size);
        ends[n] = (int64_t)(*filled += item.size);
    }
    return true;
}

bool fill_column(const Wanted *column, const Cell *cells, size_t stride, size_t records) {
    /* A local copy, so that the compiler knows that no store below aliases it. */
    const Wanted copy = *column, *wanted = &copy;
    size_t count = 0, bytes = 0;
    if (wanted->offsets) wanted->offsets[0] = 0;
    if (wanted->kind == BYTES_LIST) wanted->items[0] = 0;
    for (size_t row = 0; row < records; row++) {
        const Cell *cell = &cells[row * stride];
        if (wanted->any_absent) wanted->absent[row] = cell->count < 0;
        if (cell->count >= 0 && cell->size) {
            if (wanted->kind == FLOAT_LIST) memcpy((float *)wanted->values + count, cell->data, cell->size);
            else if (wanted->kind == INT64_LIST
                         ? !fill_integers(cell, (uint64_t *)wanted->values + count)
                         : !fill_bytes(cell, wanted, wanted->items + count + 1, &bytes))
                return false;
            count += (size_t)cell->count;
        }
        if (wanted->offsets) wanted->offsets[row + 1] = (int64_t)count;
    }
    return bytes == wanted->bytes;
}
